// The script of the admin port's status page, which polls `/status` and `/actors` and shows them.
// Text from a backend or a peer is only ever set as textContent, so it cannot become markup.
// biome-ignore lint/suspicious/noRedundantUseStrict: the page loads this as a script, not a module
"use strict";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const HISTORY_SHOWN = 3;

/**
 * @typedef {{actor: string, holder: ?string, age_ms: number, attempts: number,
 *   obstacle: string, cause: ?string, waiters: number}} Resume
 * @typedef {{limit: number, under_way: number, queued: number}} Usage
 * @typedef {{node: string, version: string, draining: boolean, waiters: number,
 *   calls: {lookups: Usage, resumes: Usage, suspends: ?Usage},
 *   store: {kind: string, error: ?string}, resumes: Resume[], truncated: boolean}} Status
 * @typedef {{at_ms: number, what: string, call_ms: ?number, ready_ms: ?number, trigger: ?string,
 *   reason: ?string, error: ?string}} HistoryEntry
 * @typedef {{actor: string, state: string, in_use: boolean, unused_ms: ?number,
 *   sleeps_in_ms: ?number, note: ?string, history: HistoryEntry[]}} Actor
 * @typedef {{actors: Actor[], cursor: ?string, manages_sleep: boolean}} Page
 */

/** @param {string} id @param {string} text */
function setText(id, text) {
  document.getElementById(id)?.replaceChildren(text);
}

/** @param {string[][]} cells Each cell is a text and a class. @returns {HTMLTableRowElement} */
function row(cells) {
  const tr = document.createElement("tr");
  for (const [textContent, className = ""] of cells) {
    Object.assign(tr.insertCell(), { textContent, className });
  }
  return tr;
}

/** @param {number} ms @returns {string} */
function span(ms) {
  if (ms < 1000) return `${ms} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(1)} s`;
  return `${Math.round(ms / 60_000)} min`;
}

/** @param {Resume} resume @returns {HTMLTableRowElement} */
function resumeRow(resume) {
  return row([
    [resume.actor],
    [resume.holder ?? "nobody"],
    [span(resume.age_ms), "number"],
    [`${resume.attempts}`, "number"],
    [resume.obstacle, resume.obstacle === "resume_in_progress" ? "" : "stuck"],
    [`${resume.waiters}`, "number"],
    [resume.cause ?? "", "cause"],
  ]);
}

/** @param {HistoryEntry} entry @returns {string} */
function describeEntry({ at_ms, what, call_ms, ready_ms, trigger, reason, error }) {
  const took = call_ms === null ? "" : ` in ${span(call_ms + (ready_ms ?? 0))}`;
  const details = [trigger, reason, error].filter(Boolean).join(" · ");
  return `${new Date(at_ms).toLocaleTimeString()} ${what.replace("_", " ")}${took} · ${details}`;
}

/** @param {Actor} actor @returns {HTMLTableRowElement} */
function actorRow({ actor, state, in_use, unused_ms, sleeps_in_ms, note, history }) {
  const idle = unused_ms === null ? "" : `idle ${span(unused_ms)}`;
  const never = state === "awake" ? "never" : "";
  const lines = history.slice(-HISTORY_SHOWN).reverse().map(describeEntry);
  return row([
    [actor],
    [state, state === "failed" ? "stuck" : ""],
    [in_use ? "in use" : idle],
    [sleeps_in_ms === null ? never : `in ${span(sleeps_in_ms)}`],
    [[state === "failed" ? null : note, ...lines].filter(Boolean).join("\n"), "cause"],
  ]);
}

/** @param {Page} page */
function showActors(page) {
  document.getElementById("actors")?.replaceChildren(...page.actors.map(actorRow));
  const more = page.cursor ? "There are more than are listed; `rouse ls` has them all." : "";
  const off = "Sleep is off, so Rouse does not know which actors are awake.";
  setText("actors-note", page.manages_sleep ? more : off);
}

/** @param {Usage} usage @returns {string} */
function describe(usage) {
  return `${usage.under_way} of ${usage.limit} under way, ${usage.queued} queued`;
}

/** @param {Status} status */
function show(status) {
  const state = status.draining ? "Draining" : "Serving";
  const store = `${status.store.kind} store ${status.store.error ? "down" : "up"}`;
  setText("node", status.node);
  setText("summary", `${state} · ${store} · ${status.waiters} waiting here · ${status.version}`);
  const { lookups, resumes, suspends } = status.calls;
  const rest = suspends ? ` · Suspends: ${describe(suspends)}` : "";
  setText("calls", `Lookups: ${describe(lookups)} · Resumes: ${describe(resumes)}${rest}`);
  setText("problem", status.store.error ?? "");
  document.getElementById("resumes")?.replaceChildren(...status.resumes.map(resumeRow));
  const empty = status.resumes.length === 0 ? "No resumes are under way." : "";
  setText("note", status.truncated ? "There are more than are listed." : empty);
}

/** @template T @param {string} path @param {(reply: T) => void} onReply @param {() => void} onFailure */
async function follow(path, onReply, onFailure) {
  try {
    const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    onReply(await response.json());
  } catch {
    onFailure();
  }
  setTimeout(follow, REFRESH_MS, path, onReply, onFailure);
}

follow("status", show, () =>
  setText("problem", "This replica is not answering. The list is as it last was."),
);
follow("actors?history", showActors, () => setText("actors-note", "This list is as it last was."));
