// @ts-check
// Asks for the job's state again and again, and shows it.

import { Chart, Zoom } from "./charts.js";
import { bytes, compact, count, duration, element, milliseconds, moment, prose, score } from "./text.js";

/**
 * What `Report::to_page_json` gives.
 * @typedef {Record<string, number>} Scores
 * @typedef {Record<typeof PHASES[number], number>} Breakdown
 * @typedef {{role: string, id: number, cause: string, model_version: number}} Recovery
 * @typedef {{message: string, time?: number, elapsed_s: number, model_version?: number, kind: string}} JobEvent
 * @typedef {{role: string, id: number, state: string, samples_per_s?: number, step_ms?: Breakdown, call_ms?: number,
 *   rows?: number, cpu_cores?: number, memory_bytes?: number, free_bytes?: number}} Vitals
 * @typedef {{training: {points: [number, number, number | null][]}, evaluations: {points: [number, Scores][]},
 *   events: JobEvent[], scalings: JobEvent[]}} JobHistory
 * @typedef {{job_name: string, model_def: string, elapsed_s?: number, checkup: {processes: Vitals[]},
 *   checkpoints: number[], best_version?: number, monitor?: string, stall?: string, recoveries: Recovery[],
 *   history: JobHistory}} Details
 * @typedef {{samples_per_s?: number, step_ms?: Breakdown, metrics: Scores, exported_version?: number}} Summary
 * @typedef {{status: string, cause?: string, activity?: string, model_version: number, records_trained: number,
 *   records_total: number, epoch: number, epochs: number, loss?: number, samples_per_s?: number,
 *   stream?: {lag_records?: number, lag_files?: number, published_version?: number, hold?: string},
 *   seconds_left?: number, step_ms?: Breakdown, checkpoint_version?: number, recoveries: number, notes: string[],
 *   advice: {kind: string, message: string}[], summary?: Summary, details: Details}} Job
 */

const PHASES = /** @type {const} */ (["read", "pull", "compute", "push", "wait"]);
const MOST_PROCESSES = 200;
const RETRY_MS = 1000;
/** @type {Record<string, string>} */
const TONES = {
  running: "good", succeeded: "good", stopped: "warn", stalled: "bad", failed: "bad", interrupted: "bad",
  leading: "good", serving: "good", training: "good", evaluating: "good",
  starting: "warn", pending: "warn", loading: "warn", leaving: "warn", silent: "bad", missing: "bad", lost: "bad",
};

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @type {(process: {role: string, id: number}) => string} */
const nameOf = ({ role, id }) => (role === "master" ? role : `${role} ${id}`);
/** @type {(step?: Breakdown) => number} */
const total = (step) => PHASES.reduce((sum, phase) => sum + (step?.[phase] ?? 0), 0);
/** @type {(name: string) => boolean} */
const isLoss = (name) => /(^|\/)(log)?loss$/.test(name);
/** @type {(job: Job) => boolean} */
const isStalled = (job) => job.status === "running" && job.details.stall != null;

const zoom = new Zoom(show);
const charts = {
  loss: new Chart(byId("loss"), zoom, score),
  metrics: new Chart(byId("metrics"), zoom, score),
  speed: new Chart(byId("speed"), zoom, count, true),
};

/**
 * Leaves alone what hasn't changed, so that a selection in it lasts.
 * @param {string} id
 * @param {(Node | string)[]} children
 */
function fill(id, children) {
  const next = /** @type {HTMLElement} */ (byId(id).cloneNode());
  next.append(...children);
  if (!next.isEqualNode(byId(id))) byId(id).replaceChildren(...next.childNodes);
}

/** @param {Job} job */
function showHeader(job) {
  const { cause, activity, details } = job;
  const status = isStalled(job) ? "stalled" : job.status;
  document.title = `${details.job_name} · ${status} · gradhive`;
  fill("name", [details.job_name]);
  fill("status", [status]);
  byId("status").className = `pill ${TONES[status]}`;
  const words = [details.model_def, status === "failed" ? "" : (cause ?? details.stall ?? activity)];
  fill("headline", prose(words.filter(Boolean).join(" · ")));
}

/** @param {Job} job */
function showFigures(job) {
  const { details, summary } = job;
  const done = job.status === "succeeded" ? 1 : job.records_trained / Math.max(job.records_total, 1);
  /** @type {HTMLProgressElement} */ (byId("bar")).value = done;
  const { stream } = job;
  byId("bar").hidden = Boolean(stream);
  const exported = summary?.exported_version;
  const [step, scores] = exported == null ? (details.history.evaluations.points.at(-1) ?? []) : [exported, summary?.metrics];
  const names = Object.keys(scores ?? {});
  // The loss decides where the monitored metric is undefined.
  const metric = names.find((name) => name === details.monitor) ?? names.find((name) => name === "loss");
  const latest = details.history.training.points.at(-1);
  const lost = details.recoveries.at(-1);
  const epoch = job.epochs ? `epoch ${count(job.epoch)} of ${count(job.epochs)}` : `${compact(job.records_trained)} records`;
  const isRunning = job.status === "running";
  const best = details.best_version;
  const scored = exported != null ? `exported, of step ${count(step)}`
    : `at step ${count(step)}${best == null ? "" : best === step ? ", the best" : `; best at step ${count(best)}`}`;
  const speed = details.checkup.processes.reduce((sum, process) => sum + (process.samples_per_s ?? 0), 0);
  const figures = [
    stream
      ? ["Published step", count(stream.published_version), stream.hold ? "publishing has stopped" : `of ${count(job.model_version)}, ${epoch}`]
      : ["Progress", `${Math.floor(100 * done)}%`, epoch],
    !isRunning ? ["Time", duration(details.elapsed_s), "of its last run"]
      : stream ? ["Lag", count(stream.lag_records ?? stream.lag_files), `${stream.lag_files == null ? "records" : "files"} to train on`]
      : ["Time left", duration(isStalled(job) ? null : job.seconds_left), `${duration(details.elapsed_s)} so far`],
    isRunning && job.loss != null
      ? ["Training loss", score(job.loss), "just now"]
      : ["Training loss", score(latest?.[1]), latest ? `up to step ${count(latest[0])}` : ""],
    metric
      ? [`Validation ${metric}`, score(scores?.[metric]), scored]
      : ["Validation", score(null), isRunning ? "none yet" : "none"],
    isRunning
      ? ["Samples a second", count(isStalled(job) ? 0 : speed), `mean ${count(job.samples_per_s)}`]
      : ["Samples a second", count(summary?.samples_per_s), "mean while training"],
    ["Recoveries", count(job.recoveries), lost ? `last: ${nameOf(lost)}` : ""],
  ];
  fill("figures", figures.map(([name, value, remark]) =>
    element("div", "", element("dt", "", name), element("dd", "", value, element("small", "", remark)))));
}

/** @param {Job} job */
function showAdvice({ status, cause, advice, notes }) {
  /** @type {(tone: string, lead: string, message: string) => HTMLElement} */
  const notice = (tone, lead, message) =>
    element("p", `notice ${tone}`, element("b", "", `${lead}  `), element("span", "", ...prose(message)));
  fill("advice", [
    ...(status === "failed" ? [notice("bad", "Failed", cause ?? "")] : []),
    ...advice.map(({ kind, message }) =>
      notice(kind === "memory" ? "bad" : "warn", status === "running" ? "Advice" : "At its end", message)),
    ...notes.map((note) => notice("faint", "Note", note)),
  ]);
}

function showZoom() {
  const [from, to] = zoom.range;
  fill("span", [zoom.chosen ? `Steps ${count(from)} to ${count(to)}` : "All steps"]);
}

/** @param {Job} job */
function showCharts({ status, model_version, details: { history, recoveries } }) {
  zoom.lastStep = Math.max(model_version, 1);
  showZoom();
  /** @type {import("./charts.js").Mark[]} */
  const marks = [];
  recoveries.forEach((lost) => marks.push({ step: lost.model_version, label: `${nameOf(lost)} lost`, tone: "bad" }));
  history.scalings.forEach((event) => marks.push({ step: event.model_version ?? 0, label: "scaled", tone: "scaled" }));
  marks.sort((a, b) => a.step - b.step);
  const [training, evaluations] = [history.training.points, history.evaluations.points];
  /** @type {(name: string) => [number, number | null][]} */
  const scored = (name) => evaluations.map(([step, scores]) => [step, scores[name] ?? null]);
  const names = [...new Set(evaluations.flatMap(([, scores]) => Object.keys(scores)))].filter((name) => name !== "loss");
  // A second loss would flatten the other curves.
  const metrics = names.map((label) => ({ label, points: scored(label), hidden: isLoss(label) && !names.every(isLoss) }));
  const yet = status === "running" ? " yet" : "";
  /** @type {(chart: Chart, curves: import("./charts.js").Curve[], excuse: string) => void} */
  const draw = (chart, curves, excuse) => chart.show(curves, marks, excuse + yet);
  draw(charts.loss, [
    { label: "training", points: training.map(([step, loss]) => [step, loss]) },
    { label: "validation", points: scored("loss") },
  ], "No report");
  draw(charts.metrics, metrics, "No metric");
  draw(charts.speed, [{ label: "samples/s", points: training.map(([step, , speed]) => [step, speed]) }], "No report");
}

/**
 * @param {Breakdown} step
 * @param {number} full The milliseconds that fill the bar.
 */
function stack(step, full) {
  return element("div", "stack", ...PHASES.map((phase) => {
    const part = element("span", phase);
    part.style.width = `${(100 * step[phase]) / full}%`;
    part.title = `${phase} ${milliseconds(step[phase])}`;
    return part;
  }));
}

/** @param {Job} job */
function showProcesses(job) {
  const { checkup, recoveries } = job.details;
  const all = [...checkup.processes];
  if (all.length > MOST_PROCESSES) {
    /** @type {(process: Vitals) => number} */
    const rank = ({ role, state }) => Number(role === "worker" && TONES[state] === "good");
    all.sort((a, b) => rank(a) - rank(b) || total(b.step_ms) - total(a.step_ms));
  }
  const longest = Math.max(...all.map((process) => total(process.step_ms)));
  const rows = all.slice(0, MOST_PROCESSES).map((process) => {
    const { state, samples_per_s, step_ms: step, call_ms, rows, cpu_cores, memory_bytes, free_bytes } = process;
    // A mean takes many seconds to fade.
    const speed = isStalled(job) && samples_per_s != null ? 0 : samples_per_s;
    const losses = recoveries.filter((lost) => nameOf(lost) === nameOf(process));
    const lost = element("td", "number", losses.length ? element("span", "pill bad", `lost ${losses.length}×`) : "");
    lost.title = losses.at(-1)?.cause ?? "";
    const held = rows ? `${compact(rows)} rows, ` : "";
    const memory = element("td", "number", element("span", "faint", held), bytes(memory_bytes));
    memory.title = free_bytes == null ? "" : `${bytes(free_bytes)} free on its machine`;
    const timing = step ? [stack(step, longest), milliseconds(total(step))]
      : call_ms == null ? [] : [element("span", "faint", "in calls to it"), milliseconds(call_ms)];
    return element("tr", "",
      element("td", "", nameOf(process)),
      element("td", "", element("span", `pill ${TONES[state] ?? "faint"}`, state)),
      element("td", "number", speed == null ? "" : `${count(speed)} samples/s`),
      element("td", "number", cpu_cores == null ? "" : `${Math.round(100 * cpu_cores)}%`),
      memory,
      element("td", "wide", timing.length ? element("div", "timing", ...timing) : ""),
      lost);
  });
  const rest = all.length ? `and ${count(all.length - rows.length)} more` : "None is known";
  fill("processes", [...rows, ...(rows.length && all.length === rows.length ? [] : [element("tr", "", element("td", "faint", rest))])]);
}

/** @param {Job} job */
function showBreakdown(job) {
  const step = job.summary?.step_ms ?? job.step_ms;
  if (!step) return fill("breakdown", [element("p", "faint", "No minibatch has been timed")]);
  const keys = PHASES.map((phase) => element("span", "",
    element("span", `swatch ${phase}`),
    `${phase} ${Math.round((100 * step[phase]) / total(step))}% `,
    element("span", "faint", milliseconds(step[phase]))));
  fill("breakdown", [stack(step, total(step)), element("div", "keys", ...keys)]);
}

/** @param {Job} job */
function showCheckpoints({ checkpoint_version: latest, details: { checkpoints, best_version } }) {
  const steps = [...new Set(checkpoints.length || latest == null ? checkpoints : [latest])].reverse();
  const pills = steps.map((step, place) => {
    const words = [`step ${count(step)}`, place === 0 && "latest", step === best_version && "best"];
    return element("span", step === best_version ? "pill good" : "pill", words.filter(Boolean).join(" · "));
  });
  fill("checkpoints", pills.length ? pills : [element("p", "faint", "None")]);
}

/** @param {Job} job */
function showEvents({ details: { history } }) {
  const rows = history.events.toReversed().map(({ message, time, elapsed_s, kind }) => {
    const tone = kind === "lost" ? "bad" : kind === "scaling" ? "scaled" : message.startsWith("warning") ? "warn" : "";
    const when = time == null ? `+${duration(elapsed_s)}` : moment(time);
    return element("tr", "", element("td", "faint", when), element("td", tone, ...prose(message)));
  });
  fill("events", rows.length ? rows : [element("tr", "", element("td", "faint", "None"))]);
}

/** @type {Job | undefined} */
let shown;

function show() {
  for (const part of [showHeader, showFigures, showAdvice, showCharts, showProcesses, showBreakdown, showCheckpoints, showEvents]) {
    if (shown) part(shown);
  }
}

/** @param {string} [trouble] */
function showConnection(trouble) {
  byId("connection").hidden = !trouble;
  fill("connection", [element("span", "", ...prose(trouble ?? ""))]);
  if (trouble && shown?.status === "running") {
    fill("status", ["out of touch"]);
    byId("status").className = "pill bad";
  }
}

async function follow() {
  const query = new URLSearchParams({ token: new URLSearchParams(location.search).get("token") ?? "" });
  for (let heardAt = Date.now(); ; query.set("wait", "")) {
    const askedAt = Date.now();
    const answer = await fetch(`state?${query}`, { signal: AbortSignal.timeout(15_000) }).catch(() => undefined);
    /** @type {Job | undefined} */
    const job = answer?.ok ? await answer.json().catch(() => undefined) : undefined;
    if (job) {
      [shown, heardAt] = [job, Date.now()];
      show();
      showConnection();
    } else if (answer?.status === 401) {
      showConnection("This address has the token of another job or an earlier run. `gradhive status JOB` gives the present one.");
    } else if (!shown?.summary) {
      showConnection(`No answer since ${moment(heardAt / 1000)}. The page goes on if a new master takes over; ` +
        "for a job that has ended, run `gradhive dashboard JOB`.");
    }
    // A running job's master holds the request, which paces these.
    const least = job?.status === "running" ? RETRY_MS / 4 : RETRY_MS;
    await new Promise((resolve) => setTimeout(resolve, askedAt + least - Date.now()));
  }
}

byId("zoom-in").addEventListener("click", () => zoom.move(0.5));
byId("zoom-out").addEventListener("click", () => zoom.move(2));
byId("earlier").addEventListener("click", () => zoom.move(1, -0.5));
byId("later").addEventListener("click", () => zoom.move(1, 0.5));
byId("zoom-reset").addEventListener("click", () => zoom.reset());

// In a cookie, since each job's page has another port, and only cookies are shared between ports.
const { dataset } = document.documentElement;
const remembered = document.cookie.match(/\bgradhive-theme=(light|dark)\b/)?.[1];
if (remembered) dataset.theme = remembered;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", show);
byId("theme").addEventListener("click", () => {
  const isDark = dataset.theme ? dataset.theme === "dark" : prefersDark.matches;
  dataset.theme = isDark ? "light" : "dark";
  document.cookie = `gradhive-theme=${dataset.theme}; path=/; max-age=31536000; samesite=strict`;
  show();
});
follow();
