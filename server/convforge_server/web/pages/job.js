// One job: live while it trains, and then its report and model.

import { download, get, path, post, withQuery } from "../api.js";
import { h, update } from "../dom.js";
import {
  count,
  counted,
  duration,
  imageShape,
  interval,
  literal,
  percent,
  timeLeft,
  words,
} from "../format.js";
import { follow, oncePerFrame, poll } from "../live.js";
import { action, confirmed, deletion } from "../parts/actions.js";
import { classifier } from "../parts/classifier.js";
import { curves } from "../parts/curves.js";
import {
  card,
  clipped,
  facts,
  figures,
  heading,
  notice,
  progressCard,
  when,
} from "../parts/layout.js";
import { reportView } from "../parts/report.js";
import { blockInWords, flatten, isActive, jobName, modelName } from "../spec.js";

export default async function jobPage({ root, signal, id }) {
  const route = path`jobs/${id}`;
  const [top, trained, charts] = [h(".stack"), h(".stack"), curves(signal)];
  let job = await get(route, signal);
  let report = null;
  const render = oncePerFrame(() => {
    if (signal.aborted) return;
    update(
      top,
      title(job, route, accept),
      notices(job),
      isActive(job) ? advance(job) : scores(job, report),
    );
  });

  /** Answers may overtake each other and the stream, but a job that has ended stays so. */
  function accept(fresh) {
    if (!isActive(job) && isActive(fresh)) return;
    const history = fresh.history.length < job.history.length ? job.history : fresh.history;
    job = { ...fresh, history };
    charts.element.hidden = !isActive(job) && !job.history.length;
    charts.draw([job]);
    render();
  }

  /** The stream starts from the job's first event, so much of it may be known already. */
  async function take(events) {
    for (const { kind, data } of events) {
      if (kind === "epoch") job.history[data.epoch - 1] = data;
      const reached = kind === "epoch" ? afterEpoch(job, data) : data;
      if (job.status === "running" && reached.step > job.progress.step) job.progress = reached;
    }
    accept(events.some(({ kind }) => kind === "status") ? await get(route, signal) : job);
  }

  async function showModel() {
    if (job.status !== "succeeded") return false;
    report = await get(`${route}/report`, signal);
    trained.append(reportView(job, report, signal), classifier(job, signal));
    render();
    return false;
  }

  root.append(top, charts.element, trained, settings(job));
  accept(job);
  await Promise.all([
    follow(`${route}/events`, signal, () => isActive(job), take).then(() =>
      poll(signal, 0, showModel),
    ),
    // A queued job's place in line changes without an event.
    poll(signal, 2000, async () => {
      if (job.status === "queued") accept(await get(route, signal));
      return isActive(job);
    }),
  ]);
}

/** The server sends no progress between quick epochs. */
function afterEpoch({ progress: { epochs, steps }, history }, { epoch, ...last }) {
  const recent = history.slice(-50);
  const seconds = recent.reduce((sum, each) => sum + each.seconds + each.eval_seconds, 0);
  const seconds_left = ((epochs - epoch) * seconds) / recent.length;
  return {
    epoch: Math.min(epoch + 1, epochs),
    epochs,
    step: epoch * last.steps,
    steps,
    seconds_left,
  };
}

function title(job, route, accept) {
  const link = (href, ...text) => h("a", { href }, text);
  const { dataset, parent } = job.spec;
  return heading(jobName(job), {
    id: job.id,
    state: job.status,
    details: [
      link(path`#/datasets/${dataset}`, clipped(job.dataset_name)),
      `${modelName(job.spec)} model`,
      job.result?.device ?? job.type.toUpperCase(),
      parent && link(path`#/jobs/${parent}`, "its parent"),
      job.sweep && link(path`#/sweeps/${job.sweep}`, "its sweep"),
      when(job.created_at),
    ],
    actions: isActive(job) ? controls(job, route, accept) : nextSteps(job, route),
  });
}

function controls(job, route, accept) {
  const send = async (verb) => accept(await post(`${route}/${verb}`));
  const verb = job.status === "paused" ? "resume" : "pause";
  const toggle = action(words(verb), () => send(verb));
  toggle.dataset.key = "toggle"; // one button, so that it keeps the focus
  async function cancel() {
    const loss = "Its training so far is lost. A paused job can go on later.";
    if (await confirmed("Cancel this job?", loss, "Cancel job")) await send("cancel");
  }
  return [toggle, action("Cancel", cancel, ".danger")];
}

function nextSteps(job, route) {
  const other = job.type === "gpu" ? "cpu" : "gpu";
  const form = (label, query) => h("a.button", { href: withQuery("#/jobs/new", query) }, label);
  const save = (label, format) =>
    action(`↓ ${label}`, () => download(`${route}/model?format=${format}`, `${job.id}.${format}`));
  async function compare() {
    const twin = await post("jobs", { ...job.spec, type: other });
    location.hash = withQuery("#/jobs/compare", { job: [job.id, twin.id] });
  }
  return [
    form("Run again", { like: job.id }),
    job.result && [
      form("Train further", { parent: job.id, dataset: job.spec.dataset }),
      action(`Compare with ${other.toUpperCase()}`, compare),
      save("ONNX", "onnx"),
      save("safetensors", "safetensors"),
    ],
    !job.sweep && deletion(route, "Delete this job?", "Its history, report and model go with it."),
  ];
}

const notices = ({ error, result, attempt }) => [
  error && notice("error", error.message),
  attempt > 1 && notice("info", `This is attempt ${attempt}: a worker was lost on the way.`),
  result?.warnings.map((warning) => notice("warning", warning)),
];

function advance({
  status: state,
  progress: { epoch, epochs, step, steps, seconds_left, waiting },
}) {
  const reached = epoch ? `Epoch ${count(epoch)} of ${count(epochs)}` : "Not yet training";
  const notes = {
    queued: waiting ?? "It is next.",
    paused: "Paused",
    running: timeLeft(seconds_left),
  };
  return progressCard(reached, notes[state], "Steps done", step / steps);
}

function scores({ result, history, spec }, report) {
  if (!result) return null;
  const range = (key) => report && `95% interval ${interval(report[key])}`;
  const kept = spec.keep_best
    ? `kept the best: epoch ${count(result.kept_epoch)}`
    : "kept the last";
  const stopped = result.stopped_early ? "; stopped early" : "";
  return figures(
    [`${words(result.split)} accuracy`, percent(result.accuracy), range("accuracy_interval")],
    result.plain_accuracy != null && [
      "From one view",
      percent(result.plain_accuracy),
      "without test augment",
    ],
    ["Balanced accuracy", percent(result.balanced_accuracy), range("balanced_accuracy_interval")],
    result.test && [
      "Test accuracy",
      percent(result.test.accuracy),
      counted(result.test.size, "image"),
    ],
    [
      "Training time",
      duration(result.train_seconds),
      `and ${duration(result.setup_seconds)} to set up`,
    ],
    ["Epochs", count(history.length), kept + stopped],
  );
}

function settings({ spec: { name, dataset, model, ...spec }, blocks, image }) {
  const given = Object.entries(flatten(spec)).filter(([, value]) => value !== null);
  const layers = [
    ["input", imageShape(image)],
    ...blocks.map(blockInWords),
    ["classifier", "one output for each class"],
  ];
  return h(
    ".columns",
    card("Network", null, facts(layers)),
    card(
      "Settings",
      null,
      h(".split", facts(given.map(([field, value]) => [field, literal(value)]))),
    ),
  );
}
