// The page's style and script. It draws every run in its file, so pages can be joined with `cat`.
// Text reaches the document only through append(), which never parses it.
R"html(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>zerort memory profile</title>
<style>
  :root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1a2230; --soft: #626d7e;
          --rule: #e2e6ec; --idle: #e9ecf1; }
  @media (prefers-color-scheme: dark) {
    :root { --page: #10141b; --card: #191f29; --ink: #e7ebf2; --soft: #98a3b5; --rule: #2b3442;
            --idle: #303949; }
  }
  body { margin: 0 auto; padding: 24px 28px; max-width: 1240px; background: var(--page);
         color: var(--ink); font: 14px/1.45 Inter, system-ui, sans-serif; }
  h1 { margin: 0; font-size: 22px; letter-spacing: -.01em; }
  h2 { margin: 0; font-size: 15px; }
  p { margin: 2px 0 0; color: var(--soft); }
  section { padding: 12px 16px; background: var(--card); border: 1px solid var(--rule);
            border-radius: 10px; overflow-x: auto; }
  section header { display: flex; flex-wrap: wrap; justify-content: space-between; gap: 0 16px; }
  section p { font-size: 12px; }
  .readout { min-height: 1.45em; overflow: hidden; white-space: nowrap; text-overflow: ellipsis; }
  .runs { display: grid; gap: 14px; margin: 14px 0; }
  @media (min-width: 900px) { .runs.several { grid-template-columns: 1fr 1fr; } }
  .legend { display: flex; flex-wrap: wrap; gap: 4px 16px; margin-top: 8px; font-size: 13px; }
  i { display: inline-block; width: 11px; height: 11px; margin-right: 6px; border-radius: 3px; }
  svg { display: block; width: 100%; margin-top: 4px; }
  svg text { fill: var(--soft); font-size: 11px; }
  table { width: 100%; min-width: 900px; table-layout: fixed; border-collapse: collapse;
          font-variant-numeric: tabular-nums; }
  th, td { padding: 5px 0 5px 14px; text-align: right; border-top: 1px solid var(--rule); }
  tr > :first-child { padding-left: 0; text-align: left; white-space: nowrap; }
  th { border: 0; color: var(--soft); font-size: 12px; font-weight: 500; }
  .total { font-weight: 650; }
</style>
<noscript>This page draws its charts with JavaScript.</noscript>
<script>
addEventListener('DOMContentLoaded', () => {
  const LIVE = 'live gradients', GATHERED = 'gathered weights', IDLE = 'idle buffers';
  const POOLS = {'gradient buffers': LIVE, 'gather buffers': GATHERED};
  const COLORS = {'masters': '#27477d', 'moments': '#4673b4', 'weights': '#7ba3d6',
                  'gradient sums': '#b3cbe9', [GATHERED]: '#17a589', [LIVE]: '#f0592b',
                  [IDLE]: 'var(--idle)'};
  const SPARE_COLORS = ['#a48ad4', '#d4a72c', '#c76b98', '#8b9a46'];
  const PHASES = {'start-up': '#aab2bf', forward: '#cfe3b4', backward: '#f6cf8b',
                  reduce: '#c9578f', update: '#6d5bb8'};

  const runs = [...document.querySelectorAll('script[type="application/json"]')]
      .map(element => JSON.parse(element.textContent));
  if (runs.length === 0) return;  // In joined pages, an earlier copy of this script has drawn them.
  const several = runs.length > 1;

  function fill(element, attributes, children) {
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.append(...children);
    return element;
  }
  const html = (tag, attributes, ...children) =>
      fill(document.createElement(tag), attributes, children);
  const svg = (tag, attributes, ...children) =>
      fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);

  const powerOf = bytes => Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const inUnit = (bytes, power, digits) =>
      `${(bytes / 1024 ** power).toFixed(digits)} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`;
  const size = bytes => inUnit(bytes, powerOf(bytes), bytes < 1024 ? 0 : 1);
  const duration = ns =>
      ns < 1e9 ? `${+(ns / 1e6).toPrecision(3)} ms` : `${(ns / 1e9).toFixed(2)} s`;
  const peakOf = (ranks, label) => Math.max(...ranks.map(rank => rank.peaks[label] ?? 0));
  const lastAt = (list, time) => list.findLast(entry => entry[0] <= time);

  const everyRank = runs.flatMap(run => run.ranks);
  const labels = [...new Set(everyRank.flatMap(rank => Object.keys(rank.peaks)))]
      .filter(label => ![LIVE, GATHERED, 'total'].includes(label));
  const onDisk = label => label.endsWith(' on disk');
  const others = labels.filter(label => !(label in COLORS || label in POOLS || onDisk(label)));
  others.forEach((label, i) => { COLORS[label] = SPARE_COLORS[i % SPARE_COLORS.length]; });
  // From the bottom up. A pool appears as what is in use of it, with the rest of it on top.
  // Weights that are gathered in place have no pool, and take no room of their own.
  const layers = ['masters', 'moments', 'weights', 'gradient sums', ...others, GATHERED, LIVE]
      .filter(label => peakOf(everyRank, label === GATHERED ? 'gather buffers' : label) > 0)
      .concat(IDLE);

  const copied = held => held['gather buffers'] ? held[GATHERED] ?? 0 : 0;

  function stackOf(held) {
    const idle = Object.entries(POOLS).reduce(
        (sum, [pool, used]) => sum + Math.max(0, (held[pool] ?? 0) - (held[used] ?? 0)), 0);
    const shown = {...held, [IDLE]: idle, [GATHERED]: copied(held)};
    let top = 0;
    return layers.map(label => top += shown[label] ?? 0);
  }

  const WIDTH = several ? 560 : 1150, LEFT = 56, PLOT = several ? 100 : 300;
  const STRIP = several ? 52 : 110, BAND = 7;

  // Start-up can outlast the steps, so it gets a fixed share of the axis.
  function timeAxis({phases, end}) {
    const start = phases[1]?.[0] ?? end, split = LEFT + (WIDTH - LEFT) * (start < end ? 0.06 : 1);
    return {start, split,
            timeAt: x => x < split ? start * (x - LEFT) / (split - LEFT)
                                   : start + (end - start) * (x - split) / (WIDTH - split || 1),
            x: time => time <= start ? LEFT + (split - LEFT) * time / start
                                     : split + (WIDTH - split) * (time - start) / (end - start)};
  }

  // For each pixel, the moment in it with the most in use, so that no peak falls between two.
  function columnsOf({samples}, axis) {
    const inUse = held => stackOf(held).at(-2) ?? 0, held = {}, columns = [];
    for (let x = LEFT, next = 0; x < WIDTH; ++x) {
      let best = {x, time: axis.timeAt(x), held: {...held}};
      for (; next < samples.length && axis.x(samples[next][0]) < x + 1; ++next) {
        const [time, label, bytes] = samples[next];
        held[label] = bytes;
        if (inUse(held) > inUse(best.held)) best = {x, time, held: {...held}};
      }
      columns.push({...best, stack: stackOf(best.held)});
    }
    return columns;
  }

  function area(columns, y, value, color) {
    const edge = columns.map(column => `V${y(value(column)).toFixed(1)}H${column.x + 1}`).join('');
    return svg('path', {d: `M${LEFT} ${y(0)}${edge}V${y(0)}Z`, style: `fill: ${color}`});
  }

  function rules(most, y, count) {
    const power = powerOf(most / count), rough = most / count / 1024 ** power;
    const decade = 10 ** Math.max(0, Math.floor(Math.log10(rough)));
    const step = [1, 2, 5, 10].find(each => each * decade >= rough) * decade * 1024 ** power;
    return Array.from({length: Math.floor(most / step) + 1}, (_, i) => svg('g', {},
        svg('path', {d: `M${LEFT} ${y(i * step)}H${WIDTH}`, style: 'stroke: var(--rule)'}),
        svg('text', {x: LEFT - 6, y: y(i * step) + 4, 'text-anchor': 'end'},
            i === 0 ? '0' : inUnit(i * step, power, 0))));
  }

  function describe({phases, calls}, {time, held}) {
    const [since, phase] = lastAt(phases, time), call = lastAt(calls, time);
    const gathered = held[GATHERED] ? `, ${size(held[GATHERED])} gathered` : '';
    return `${size(held[LIVE] ?? 0)} of gradients${gathered}, in ${phase}` +
           (call && call[0] >= since ? `, after ${call[1]}` : '');
  }

  const moving = ({held}) => (held[LIVE] ?? 0) + copied(held);

  function card(run) {
    const {rank, timeline, axis, columns} = run.drawn;
    const y = bytes => 6 + PLOT * (1 - bytes / most);
    const parts = [...rules(most, y, several ? 5 : 6), ...layers.map(
        (label, i) => area(columns, y, column => column.stack[i], COLORS[label])).reverse()];
    const bottom = y(0) + 26 + STRIP, zoom = bytes => bottom - STRIP * bytes / mostMoving;
    parts.push(svg('text', {x: LEFT, y: y(0) + 19}, 'Buffers in use, magnified'),
               ...rules(mostMoving, zoom, several ? 2.5 : 4),
               area(columns, zoom, moving, COLORS[LIVE]),
               area(columns, zoom, ({held}) => copied(held), COLORS[GATHERED]));
    const fullest = columns.reduce((a, b) => moving(b) > moving(a) ? b : a);
    let step = 0, began = axis.start;
    for (const [time, phase, length] of timeline.phases) {
      const x = axis.x(time), right = axis.x(time + length);
      parts.push(svg('rect', {x, y: bottom + 3, width: right - x, height: BAND,
                              fill: PHASES[phase]},
                     svg('title', {}, `${phase}: ${duration(length)}`)));
      if (phase !== 'update') continue;
      parts.push(svg('text', {x: right, y: bottom + BAND + 16, 'text-anchor': 'end'},
                     `step ${++step}: ${duration(time + length - began)}`));
      began = time + length;
    }

    const summary = `Fullest: ${describe(timeline, fullest)}`;
    const readout = html('p', {class: 'readout'}, summary);
    const cursor = svg('path', {style: 'stroke: var(--ink)'});
    const chart = svg('svg', {viewBox: `0 0 ${WIDTH} ${bottom + BAND + 20}`, role: 'img',
                              'aria-label': `${run.title}. ${summary}`}, ...parts, cursor);
    chart.onpointermove = event => {
      const box = chart.getBoundingClientRect();
      const column = columns[Math.floor((event.clientX - box.left) * WIDTH / box.width) - LEFT];
      if (!column) return;
      cursor.setAttribute('d', `M${column.x + 0.5} 0V${bottom}`);
      readout.textContent = `${size(column.stack.at(-1))} in all; ${describe(timeline, column)}`;
    };
    chart.onpointerleave = () => { cursor.removeAttribute('d'); readout.textContent = summary; };
    const peak = `peak ${size(peakOf(run.ranks, 'total'))} on rank ${rank}`;
    return html('section', {},
        html('header', {}, html('h2', {}, run.title), html('p', {}, peak)),
        ...(commonDetails ? [] : [html('p', {}, run.details)]),
        ...(timeline.full ? [html('p', {}, 'The recording ran out of room, and ends early.')] : []),
        chart, readout);
  }

  const swatch = color => html('i', {style: `background: ${color ?? 'none'}`});
  const legend = (names, colors) => html('div', {class: 'legend'},
      ...names.map(name => html('span', {}, swatch(colors[name]), name)));

  function table() {
    const {ranks} = runs[0];
    const groups = several
        ? runs.map(run => [run.title.replace(/ gradients| at once/g, ''), run.ranks])
        : ranks.length > 8 ? [['rank 0', [ranks[0]]], ['most on any rank', ranks]]
        : ranks.map(rank => [`rank ${rank.rank}`, [rank]]);
    const ours = label => label !== 'activations' && !onDisk(label);
    const row = (label, of = rank => rank.peaks[label] ?? 0) => html('tr',
        {class: label === 'total' ? 'total' : ''}, html('td', {}, swatch(COLORS[label]), label),
        ...groups.map(([, members]) => Math.max(...members.map(of)))
            .map(bytes => html('td', {title: `${bytes} bytes`}, bytes > 0 ? size(bytes) : '–')));
    return html('section', {}, html('h2', {}, 'Peak bytes by label'), html('table', {},
        html('tr', {}, html('th', {}), ...groups.map(([name]) => html('th', {}, name))),
        ...[...labels.filter(ours), 'total', ...labels.filter(label => !ours(label))]
            .map(label => row(label)),
        row('planned total', rank => rank.planned), row('the process’s growth', rank => rank.system),
        row(LIVE), row(GATHERED)),
        html('p', {}, 'The process’s growth is the system’s figure, and has the model’s own memory ' +
                      'in it. The last two rows are what was in use of the buffers. What ranks ' +
                      'hold in common counts by a rank’s share.'));
  }

  for (const run of runs) {
    const {rank, timeline} = run.ranks.find(each => each.timeline), axis = timeAxis(timeline);
    run.drawn = {rank, timeline, axis, columns: columnsOf(timeline, axis)};
  }
  const highest = value => Math.max(1, ...runs.flatMap(run => run.drawn.columns.map(value)));
  const most = highest(column => column.stack.at(-1)), mostMoving = highest(moving);
  const commonDetails = runs.every(run => run.details === runs[0].details);
  document.body.replaceChildren(
      html('h1', {}, 'zerort memory profile'),
      html('p', {}, commonDetails ? runs[0].details : `${runs.length} runs, on one scale`),
      legend(layers, COLORS), legend(Object.keys(PHASES), PHASES),
      html('div', {class: several ? 'runs several' : 'runs'}, ...runs.map(card)),
      table());
  document.querySelectorAll('script').forEach(element => element.remove());
});
</script>
)html"
