#include "memory/state/model_state.hpp"

#include <algorithm>
#include <utility>

namespace zerort {

ModelState::ModelState(const ModelSpec& model, const Plan& plan, Device& device, Disk& disk,
                       CreateFile create_file, StateOptions options, Stream stream)
    : model_(model),
      plan_(plan),
      device_(device),
      disk_(disk),
      create_file_(std::move(create_file)),
      options_(std::move(options)),
      stream_(stream),
      layouts_(std::make_shared<StateLayouts>(model, plan, options_)) {}

void ModelState::allocate_weights(const Allocator& allocator) {
  // Where every rank updates every weight, each needs its own.
  allocate(kWhole, layouts_->whole_weights, allocator, "weights",
           plan_.groups().state ? MemoryKind::per_host : MemoryKind::device);
  allocate(kLocal, layouts_->local_weights, allocator, "weights");
  allocate(kOwn, layouts_->own_weights, allocator, "weights");
  allocate(kOffloaded, layouts_->offloaded_weights, allocator, "weights");
  allocate(kGroup, layouts_->group_weights, allocator, "weights");
  allocate(kMasters, layouts_->masters, allocator, "masters");
}

void ModelState::allocate_moments(const Allocator& allocator) {
  for (int i = 0; i < moments(); ++i)
    allocate(kMoments + i, layouts_->moments[i], allocator, "moments");
  stores_.resize(kCallers + model_.states.size());
  for (std::size_t i = 0; i < model_.states.size(); ++i)
    allocate(kCallers + i, layouts_->callers_state, allocator, model_.states[i] + " state");
}

void ModelState::zero_moments() {
  for (int i = 0; i < moments(); ++i)
    stores_[kMoments + i].place->zero(layouts_->moments[i].bytes(), stream_);
}

void ModelState::allocate_sums(const Allocator& allocator) {
  // Partial sums are themselves the terms of a reduction.
  allocate(kSums, layouts_->sums, allocator, "gradient sums",
           plan_.groups().has_partial_sums() ? MemoryKind::peer_visible : MemoryKind::device);
  allocate_staging(allocator);
}

Encoding ModelState::encoding(Stored kind, std::size_t parameter) const {
  const Layout* layout = stores_of(kind).front().layout;
  return layout == nullptr ? Encoding{} : layout->encoding(parameter);
}

void* ModelState::in_place(Stored kind, std::size_t piece) const {
  const Location at = locate(kind, piece);
  return at.place == nullptr ? nullptr : at.place->address(at.offset);
}

void ModelState::read(Stored kind, std::size_t parameter, std::int64_t first,
                      const View& values) const {
  for_each_run(kind, parameter, first, values, [&](auto piece, auto start, auto skip, auto part) {
    const std::int64_t count = skip + part.elements();
    const HostBlocks blocks = on_host(locate(holder_of(kind, piece), piece, start), count, true);
    const Encoding encoding = blocks.at.encoding;
    const HostBlocks base =
        on_host(encoding.base() ? locate(base_of(kind), piece, start) : Location{}, count, true);
    Encoded{blocks.data, encoding, base.data}.decode(skip, part);
  });
}

void ModelState::write(Stored kind, std::size_t parameter, std::int64_t first,
                       const ConstView& values) {
  forget_fetched();
  const bool relative = encoding(Stored::first_moment, parameter).base().has_value();
  if (relative && kind == Stored::second_moment)
    return write_base_of_first_moment(parameter, first, values);
  encode(kind, parameter, first, values);
  if (relative && kind == Stored::first_moment) {
    const std::span<const float> exact = values.as<float>();
    last_first_moment_ = {parameter, first, {exact.begin(), exact.end()}};
  }
  if (kind == Stored::master && !encoding(kind, parameter).extends_weights())
    encode(Stored::weights, parameter, first, values);
}

// The first moment must keep its values when the second, by which it is measured, changes.
void ModelState::write_base_of_first_moment(std::size_t parameter, std::int64_t first,
                                            const ConstView& values) {
  Written moment = std::exchange(last_first_moment_, {});
  if (moment.parameter != parameter || moment.first != first ||
      std::ssize(moment.values) != values.elements()) {
    moment.values.resize(values.elements());
    read(Stored::first_moment, parameter, first, moment.values);
  }
  encode(Stored::second_moment, parameter, first, values);
  encode(Stored::first_moment, parameter, first, moment.values);
}

void ModelState::read_stored(Stored kind, std::size_t piece, std::int64_t offset,
                             std::span<std::byte> bytes) const {
  const Location at = locate(kind, piece);
  at.place->read(at.offset + offset, std::ssize(bytes), bytes.data(), stream_);
  device_.synchronize(stream_);
}

void ModelState::encode(Stored kind, std::size_t parameter, std::int64_t first,
                        const ConstView& values) {
  for_each_run(kind, parameter, first, values, [&](auto piece, auto start, auto, auto part) {
    const HostBlocks blocks = on_host(locate(kind, piece, start), part.elements(), false);
    if (blocks.data == nullptr) return;
    const Encoding encoding = blocks.at.encoding;
    const HostBlocks base =
        on_host(encoding.base() ? locate(base_of(kind), piece, start) : Location{}, part.elements(),
                !encoding.extends_weights());
    Encoded{blocks.data, encoding, base.data}.encode(part);
    put_back(blocks);
    if (encoding.extends_weights()) put_back(base);
  });
}

ModelState::HostBlocks ModelState::on_host(const Location& at, std::int64_t count,
                                           bool fetch) const {
  if (at.place == nullptr) return {};
  if (at.place->reachable_from(Side::host)) return {at, at.place->address(at.offset)};
  std::vector<std::byte> copy(at.encoding.bytes(count));
  if (fetch) {
    at.place->read(at.offset, std::ssize(copy), copy.data(), stream_);
    device_.synchronize(stream_);
  }
  return {at, copy.data(), std::move(copy)};
}

void ModelState::put_back(const HostBlocks& blocks) const {
  if (blocks.copy.empty()) return;
  blocks.at.place->write(blocks.at.offset, std::ssize(blocks.copy), blocks.data, stream_);
  device_.synchronize(stream_);
}

Stored ModelState::holder_of(Stored kind, std::size_t piece) const {
  return kind == Stored::master && !layouts_->masters.has(piece) ? Stored::weights : kind;
}

void ModelState::allocate(std::size_t store, const Layout& layout, const Allocator& allocator,
                          const std::string& label, MemoryKind kind) {
  auto& [held, place] = stores_[store];
  const Medium medium = layout.medium();
  const bool unchanged = place && *held == layout;
  held = &layout;
  if (unchanged) return;
  if (layout.bytes() == 0) {
    place = place_in_memory(device_, Medium::host, {});
  } else if (medium == Medium::disk) {
    const bool is_weights = store == kOffloaded || store == kGroup;
    const std::string& directory = is_weights ? offload().weights_path : offload().optimizer_path;
    place = place_on_disk(disk_, create_file_(directory, label, layout.bytes()));
  } else {
    const Allocate memory = medium == Medium::host
                                ? allocator(MemoryKind::pinned, "offloaded " + label)
                                : allocator(kind, label);
    place = place_in_memory(device_, medium, memory(layout.bytes()));
  }
}

ModelState::Location ModelState::locate(Stored kind, std::size_t piece, std::int64_t first) const {
  for (const Store& store : stores_of(kind)) {
    if (const Location at = locate_in(store, piece, first); at.place != nullptr) return at;
  }
  return {};
}

ModelState::Location ModelState::locate_in(const Store& store, std::size_t piece,
                                           std::int64_t first) const {
  if (store.layout == nullptr || !store.layout->has(piece)) return {};
  const Encoding encoding = store.layout->encoding(plan_.pieces()[piece].parameter);
  return {store.place.get(), store.layout->offset(piece) + encoding.bytes(first), encoding};
}

template <class Values, class Visit>
void ModelState::for_each_run(Stored kind, std::size_t parameter, std::int64_t first,
                              const Values& values, const Visit& visit) const {
  const std::int64_t end = first + values.elements();
  for (const std::size_t index : plan_.pieces_of(parameter, first, values.elements())) {
    const Piece& piece = plan_.pieces()[index];
    // The ranks of a host may have one copy of the weights, of which each writes its own pieces.
    if (kind == Stored::sum ? !layouts_->sums.has(index) : !plan_.holds_state(piece)) continue;
    const std::int64_t begin = std::max(first, piece.offset);
    const std::int64_t skip = begin % kBlock;
    visit(index, begin - skip - piece.offset, skip,
          part_of(values, begin - first, std::min(end, piece.end()) - begin));
  }
}

}  // namespace zerort
