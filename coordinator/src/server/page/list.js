// The list of actors, with its search and its pages. The coordinator does the searching, so the page
// never holds more than one page of rows.

import { call, poll } from "./api.js";
import { element, onPress, setEnabled, setLink, setState, setText } from "./dom.js";
import { percent, reason, shareAsleep, timeAsleep } from "./words.js";

const REFRESH_MS = 1500;

/**
 * @typedef {import("./api.js").Actor} Actor
 * @typedef {{actors: Actor[], matches: number, offset: number, page_size: number, awake: number,
 *   manages_sleep: boolean}} Overview
 */

/** Each actor keeps its row from one refresh to the next, so that the keyboard's focus stays in it. */
const rows = new Map();
let offset = 0;
let pageSize = 0;
let chosen = null;

/** @param {string} actor @returns {HTMLTableRowElement} */
function newRow(actor) {
  const row = element("actor-row").content.firstElementChild.cloneNode(true);
  Object.assign(row.querySelector(".name a"), { textContent: actor, href: `#actor=${actor}` });
  row.ariaCurrent = `${actor === chosen}`;
  return row;
}

/** @param {HTMLTableRowElement} row @param {Actor} actor */
function fillRow(row, actor) {
  const share = shareAsleep(actor);
  setState(row.querySelector(".state"), actor.state);
  setText(row.querySelector(".reason"), reason(actor));
  Object.assign(row.querySelector("progress"), { value: share ?? 0, hidden: share === null });
  setText(row.querySelector(".share span"), share === null ? "" : percent(share));
  row.querySelector(".share").title = timeAsleep(actor);
  setLink(row.querySelector(".link a"), actor.actor, actor.link);
}

/** @param {Actor[]} actors */
function showRows(actors) {
  const body = element("actors");
  for (const [name, row] of rows) {
    if (actors.some(({ actor }) => actor === name)) continue;
    row.remove();
    rows.delete(name);
  }
  actors.forEach((actor, place) => {
    if (!rows.has(actor.actor)) {
      rows.set(actor.actor, body.insertBefore(newRow(actor.actor), body.rows[place] ?? null));
    }
    fillRow(rows.get(actor.actor), actor);
  });
}

/** @param {Overview} overview @returns {string} */
function describeCount({ actors, matches, offset, awake, manages_sleep }) {
  const [first, last, all] = [offset + 1, offset + actors.length, matches].map((n) => n.toLocaleString("en"));
  const isNarrowed = element("search").value.trim() || element("show").value !== "all";
  const none = isNarrowed ? "No actor matches" : "Rouse knows of no actor yet";
  const shown = matches === 0 ? none : `Showing ${first} to ${last} of ${all}`;
  const off = "Sleep is off, so Rouse does not know which actors are awake";
  return `${shown} · ${manages_sleep ? `${awake.toLocaleString("en")} awake in all` : off}`;
}

/** @param {Overview} overview */
function show(overview) {
  ({ offset, page_size: pageSize } = overview);
  showRows(overview.actors);
  setText(element("count"), describeCount(overview));
  for (const id of ["previous", "next"]) element(id).hidden = overview.matches <= pageSize;
  setEnabled(element("previous"), offset > 0);
  setEnabled(element("next"), offset + pageSize < overview.matches);
}

/** @returns {Promise<Overview>} */
async function load() {
  const query = new URLSearchParams({ search: element("search").value, show: element("show").value, offset });
  return (await call(`overview?${query}`)).json();
}

/** Loads the list again at once. */
export const refreshList = poll(REFRESH_MS, load, show, () =>
  setText(element("count"), "This list is as it last was."),
);

/** @param {number} first The number of actors to pass over. */
function turnTo(first) {
  offset = Math.max(first, 0);
  refreshList();
}

/**
 * Marks the row of the actor whose details are open. When they are closed, the keyboard's focus goes
 * back to that row.
 * @param {?string} actor
 */
export function markChosen(actor) {
  if (chosen && !actor) (rows.get(chosen)?.querySelector("a") ?? element("search")).focus();
  chosen = actor;
  for (const [name, row] of rows) row.ariaCurrent = `${name === actor}`;
}

element("search").addEventListener("input", () => turnTo(0));
element("search").addEventListener("keydown", ({ key }) => {
  if (key === "Enter" && rows.size === 1) element("actors").querySelector("a").click();
});
element("show").addEventListener("change", () => turnTo(0));
onPress("previous", () => turnTo(offset - pageSize));
onPress("next", () => turnTo(offset + pageSize));
