// Loss, accuracy and time by epoch, for one job or several. The three charts share one cursor.

import { h, svg, update } from "../dom.js";
import { count, decimal, duration, percent, short } from "../format.js";
import { oncePerFrame } from "../live.js";
import { isActive } from "../spec.js";
import { linear, logarithmic, whole } from "./scales.js";

const HEIGHT = 190;
const MARGIN = { top: 8, right: 16, bottom: 22, left: 52 };
const MAX_DOTS = 30;
const LOG_RATIO = 50; // a wider range than this gets a logarithmic axis

const METRICS = [
  { key: "loss", title: "Training loss", value: decimal, tick: short },
  {
    key: "accuracy",
    title: "Accuracy",
    value: percent,
    tick: (at) => `${short(at * 100)}%`,
    most: 1,
  },
  {
    key: "seconds",
    title: "Time per epoch",
    value: duration,
    tick: (at) => (at && at < 1 ? `${short(at * 1000)} ms` : `${short(at)} s`),
    fromZero: true,
  },
];

export const swatch = (index) => h(`span.swatch.series-${index}`);

export function curves(signal) {
  let jobs = [];
  let epochs = 1;
  let cursor = null;
  const render = oncePerFrame(() => {
    const width = charts[0].plot.clientWidth; // read before any change, or each would lay out
    for (const chart of charts) {
      update(chart.readout, readout(chart.metric, jobs, cursor));
      update(chart.plot, plot(chart.metric, jobs, epochs, cursor, width));
    }
  });

  function point(epoch) {
    const reached = Math.max(0, ...jobs.map((job) => job.history.length));
    cursor = epoch === null || !reached ? null : Math.min(Math.max(Math.round(epoch), 1), reached);
    render();
  }

  function onpointermove({ clientX, currentTarget }) {
    const { left, width } = currentTarget.getBoundingClientRect();
    const share = (clientX - left - MARGIN.left) / (width - MARGIN.left - MARGIN.right);
    point(1 + share * (epochs - 1));
  }

  function onkeydown(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1, Home: -epochs, End: epochs }[event.key];
    if (!step || event.altKey) return;
    event.preventDefault();
    point((cursor ?? epochs + 1) + step * (event.shiftKey ? 10 : 1));
  }

  const leave = () => point(null);
  const charts = METRICS.map((metric) => ({
    metric,
    readout: h(".readout"),
    plot: h(".plot", {
      tabindex: 0,
      role: "img",
      "aria-label": `${metric.title}, by epoch. The arrow keys move through the epochs.`,
      ...{ onpointermove, onkeydown, onpointerleave: leave, onblur: leave },
    }),
  }));
  const element = h(
    ".charts",
    charts.map((each) => h("section.card", h("h2", each.metric.title), each.readout, each.plot)),
  );
  const observer = new ResizeObserver(render);
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());

  function draw(shown) {
    jobs = shown;
    epochs = Math.max(1, ...jobs.map(span));
    render();
  }
  return { element, draw };
}

/** A running job's axis grows in jumps, so that its curve neither creeps nor hides in a corner. */
function span(job) {
  if (!isActive(job)) return job.history.length;
  return Math.min(job.spec.epochs, 10 * 2 ** Math.ceil(Math.log2(job.history.length / 10 + 1)));
}

function readout(metric, jobs, cursor) {
  const records = jobs.map(({ history }) => (cursor ? history[cursor - 1] : history.at(-1)));
  const epoch = cursor ?? (jobs.length === 1 ? records[0]?.epoch : null);
  return [
    records.map((record, index) =>
      h("strong", jobs.length > 1 && swatch(index), metric.value(record?.[metric.key])),
    ),
    h("span.muted", epoch ? `epoch ${count(epoch)}` : jobs.length > 1 && "latest"),
  ];
}

function plot(metric, jobs, epochs, cursor, width) {
  const series = jobs.map((job) => job.history.map((record) => record[metric.key]));
  const values = series.flat();
  if (!values.length) return h("p.muted", "No epoch has finished.");
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const [across, up] = [whole(epochs, Math.max(width / 60, 2)), verticalScale(metric, values)];
  const x = (epoch) => (MARGIN.left + across.at(epoch) * (right - MARGIN.left)).toFixed(1);
  const y = (value) => (bottom - up.at(value) * (bottom - MARGIN.top)).toFixed(1);
  const dot = (value, index) =>
    (epochs <= MAX_DOTS || index + 1 === cursor) &&
    svg("circle", { cx: x(index + 1), cy: y(value), r: index + 1 === cursor ? 4 : 2.5 });
  return svg(
    "svg",
    { width, height: HEIGHT },
    up.ticks.map((tick) => [
      svg("line", { x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text.up", { x: MARGIN.left - 8, y: y(tick) }, metric.tick(tick)),
    ]),
    across.ticks.map((tick) => svg("text", { x: x(tick), y: HEIGHT - 4 }, count(tick))),
    cursor && svg("line.cursor", { x1: x(cursor), x2: x(cursor), y1: MARGIN.top, y2: bottom }),
    series.map((line, index) =>
      svg(
        `g.series-${index}`,
        svg("polyline", { points: line.map((value, at) => `${x(at + 1)},${y(value)}`).join(" ") }),
        line.map(dot),
      ),
    ),
  );
}

function verticalScale({ most, fromZero }, values) {
  const low = values.reduce((least, value) => Math.min(least, value));
  const high = values.reduce((greatest, value) => Math.max(greatest, value));
  if (!most && low > 0 && high / low > LOG_RATIO) return logarithmic(low, high);
  return linear(fromZero ? 0 : low, high, most);
}
