// The words in which the page describes times, actors and their histories.

/** @typedef {import("./api.js").Actor} Actor */

const EVENTS = {
  woke: "Woke",
  wake_failed: "Failed to wake",
  wake_abandoned: "Was not ready in time",
  slept: "Went to sleep",
  kept_awake: "Was kept awake",
  sleep_failed: "Failed to sleep",
  exited: "Stopped by itself",
};

/** @param {number} ms @returns {string} A length of time, like "80 ms" or "14 min". */
export function span(ms) {
  if (ms < 1000) return `${ms} ms`;
  if (ms < 10_000) return `${(ms / 1000).toFixed(1)} s`;
  if (ms < 120_000) return `${Math.round(ms / 1000)} s`;
  if (ms < 7_200_000) return `${Math.round(ms / 60_000)} min`;
  return `${Math.round(ms / 3_600_000)} h`;
}

/** @param {string} text A message that was written for a terminal. @returns {string} */
export function withQuotes(text) {
  return text.replaceAll(/`([^`]*)`/g, "“$1”");
}

/** @param {Actor} actor @returns {string} What keeps the actor awake, or what is wrong with it. */
export function reason({ state, in_use, unused_ms, sleeps_in_ms, note }) {
  const parts = [note];
  if (state === "awake" && !in_use) {
    parts.push(`unused for ${span(unused_ms)}`);
    if (sleeps_in_ms !== null) parts.push(`sleeps in ${span(sleeps_in_ms)}`);
    else if (!note) parts.push("its idle time is “never”");
  }
  return withQuotes(parts.filter(Boolean).join("; "));
}

/** @param {Actor} actor @returns {?number} The share of time asleep, from 0 to 1, if it is known. */
export function shareAsleep({ time_asleep }) {
  return time_asleep?.known_ms ? time_asleep.asleep_ms / time_asleep.known_ms : null;
}

/** @param {number} share @returns {string} */
export function percent(share) {
  return `${Math.round(share * 100)}%`;
}

/** @param {Actor} actor @returns {string} A sentence on the time asleep, or "" if that is not known. */
export function timeAsleep(actor) {
  const share = shareAsleep(actor);
  return share === null ? "" : `Asleep for ${percent(share)} of the last ${span(actor.time_asleep.known_ms)}.`;
}

/** @param {import("./api.js").HistoryEntry} entry @returns {string} */
export function describeEntry({ at_ms, what, call_ms, ready_ms, trigger, reason, error }) {
  const took = call_ms === null ? "" : ` in ${span(call_ms + (ready_ms ?? 0))}`;
  const cause = trigger ? ` (${trigger})` : "";
  const details = [reason, error].filter(Boolean).map((text) => `: ${text}`).join("");
  return `${new Date(at_ms).toLocaleTimeString()} · ${EVENTS[what] ?? what}${took}${cause}${details}`;
}
