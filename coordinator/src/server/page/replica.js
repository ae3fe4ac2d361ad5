// The parts of the page that show `/status`: this replica's health at the top, and the resumes that
// are under way on all replicas at the bottom.

import { call, poll } from "./api.js";
import { element, setText } from "./dom.js";
import { span } from "./words.js";

const REFRESH_MS = 1000;
/** The oldest resumes come first, and those are the ones that need a look. */
const RESUMES_SHOWN = 100;

/**
 * @typedef {{actor: string, holder: ?string, age_ms: number, attempts: number,
 *   obstacle: string, cause: ?string, waiters: number}} Resume
 * @typedef {{limit: number, under_way: number, queued: number}} Usage
 * @typedef {{node: string, version: string, draining: boolean, waiters: number,
 *   calls: {lookups: Usage, resumes: Usage, suspends: ?Usage},
 *   store: {kind: string, error: ?string}, resumes: Resume[], truncated: boolean}} Status
 */

/** @param {Resume} resume @returns {HTMLTableRowElement} */
function resumeRow({ actor, holder, age_ms, attempts, obstacle, waiters, cause }) {
  const row = document.createElement("tr");
  for (const text of [actor, holder ?? "nobody", span(age_ms), attempts, obstacle, waiters, cause ?? ""]) {
    row.insertCell().textContent = text;
  }
  row.cells[4].classList.toggle("bad", obstacle !== "resume_in_progress");
  row.cells[6].className = "words dim";
  return row;
}

/** @param {Status} status */
function show({ node, version, draining, waiters, calls, store, resumes, truncated }) {
  const valkey = store.kind === "valkey" && `Valkey is ${store.error ? "down" : "up"}`;
  const health = [draining ? "Shutting down" : "Serving", valkey, `Requests waiting: ${waiters}`, `Version ${version}`];
  setText(element("node"), node);
  setText(element("summary"), health.filter(Boolean).join(" · "));
  setText(element("problem"), store.error ?? "");

  element("resumes").replaceChildren(...resumes.slice(0, RESUMES_SHOWN).map(resumeRow));
  element("resumes-table").hidden = resumes.length === 0;
  const more = truncated || resumes.length > RESUMES_SHOWN ? "There are more than are listed." : "";
  setText(element("resumes-note"), resumes.length === 0 ? "No wakes are under way." : more);

  const usages = Object.entries(calls).filter(([, usage]) => usage);
  const describe = ([name, { under_way, limit, queued }]) => `${under_way} of ${limit} ${name}, ${queued} queued`;
  const isCalling = usages.some(([, { under_way, queued }]) => under_way + queued > 0);
  setText(element("calls"), isCalling ? `Calls to the backend: ${usages.map(describe).join(" · ")}` : "");
}

/** Starts to keep these parts up to date. */
export function followReplica() {
  const load = async () => (await call("status")).json();
  poll(REFRESH_MS, load, show, () => {
    setText(element("summary"), "No answer");
    setText(element("problem"), "Rouse is not answering. The page is as it last was.");
  });
}
