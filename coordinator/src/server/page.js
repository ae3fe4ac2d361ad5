// Text from a backend or a peer is only ever set as textContent, so it cannot become markup.
// biome-ignore lint/suspicious/noRedundantUseStrict: the page loads this as a script, not a module
"use strict";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;

/**
 * @typedef {{actor: string, holder: ?string, age_ms: number, attempts: number,
 *   obstacle: string, cause: ?string, waiters: number}} Resume
 * @typedef {{limit: number, under_way: number, queued: number}} Usage
 * @typedef {{node: string, version: string, draining: boolean, waiters: number,
 *   calls: {lookups: Usage, resumes: Usage},
 *   store: {kind: string, error: ?string}, resumes: Resume[], truncated: boolean}} Status
 */

/** @param {string} id @param {string} text */
function setText(id, text) {
  document.getElementById(id)?.replaceChildren(text);
}

/** @param {Resume} resume @returns {HTMLTableRowElement} */
function row(resume) {
  const tr = document.createElement("tr");
  for (const [textContent, className] of [
    [resume.actor, ""],
    [resume.holder ?? "nobody", ""],
    [`${(resume.age_ms / 1000).toFixed(1)} s`, "number"],
    [`${resume.attempts}`, "number"],
    [resume.obstacle, resume.obstacle === "resume_in_progress" ? "" : "stuck"],
    [`${resume.waiters}`, "number"],
    [resume.cause ?? "", "cause"],
  ]) {
    Object.assign(tr.insertCell(), { textContent, className });
  }
  return tr;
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
  const { lookups, resumes } = status.calls;
  setText("calls", `Lookups: ${describe(lookups)} · Resumes: ${describe(resumes)}`);
  setText("problem", status.store.error ?? "");
  document.getElementById("resumes")?.replaceChildren(...status.resumes.map(row));
  const empty = status.resumes.length === 0 ? "No resumes are under way." : "";
  setText("note", status.truncated ? "There are more than are listed." : empty);
}

async function refresh() {
  try {
    const response = await fetch("status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    show(await response.json());
  } catch {
    setText("problem", "This replica is not answering. The list is as it last was.");
  }
  setTimeout(refresh, REFRESH_MS);
}

refresh();
