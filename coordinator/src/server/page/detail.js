// The panel for one actor: its state, the buttons that act on it, its history and its live output.

import { call, poll, Refusal } from "./api.js";
import { element, onPress, setEnabled, setLink, setState, setText } from "./dom.js";
import { refreshList } from "./list.js";
import { describeEntry, reason, span, timeAsleep, withQuotes } from "./words.js";

const REFRESH_MS = 1000;
const OUTPUT_LINES = 200;
/** A program can write very long lines, which would make the page slow. */
const OUTPUT_CHARACTERS = 100_000;
/** The coordinator answers an action within 45 s, even if that is still under way. */
const ACTION_TIMEOUT_MS = 55_000;
const UNDER_WAY = { wake: "Waking…", sleep: "Putting it to sleep…", restart: "Restarting…" };

/** The id of the actor that is shown, or null while the panel is closed. */
let chosen = null;
let isOperator = false;
/** The action that was asked for last. Only its outcome is shown, and only while its actor is. */
let lastAction = null;
/** How far the page itself has scrolled the output. A smaller window moves its end, and not this. */
let followedTo = 0;

/** @param {import("./api.js").Actor | null} actor */
function showActor(actor) {
  if (!actor) return;
  const { start } = actor;
  const facts = [
    reason(actor),
    start && `It has been starting for ${span(start.waited_ms)}: ${start.obstacle}`,
    start?.fix && `Likely fix: ${start.fix}`,
    timeAsleep(actor),
  ];
  setState(element("detail-state"), actor.state);
  setLink(element("detail-link"), actor.actor, actor.link);
  setText(element("detail-facts"), withQuotes(facts.filter(Boolean).join("\n")));

  const entries = (actor.history ?? []).map(describeEntry).reverse();
  const lines = entries.length > 0 ? entries : ["Nothing has happened to it in the last day."];
  if (element("history").textContent === lines.join("")) return;
  const item = (textContent) => Object.assign(document.createElement("li"), { textContent });
  element("history").replaceChildren(...lines.map(item));
}

/** @param {?string} text The newest output, or null if it is not to be shown. */
function showOutput(text) {
  const output = element("output");
  const bottom = Math.min(followedTo, output.scrollHeight - output.clientHeight);
  const isScrolledUp = output.scrollTop < bottom - 20;
  const isSelected = !getSelection().isCollapsed && output.contains(getSelection().anchorNode);
  // New lines would move the ones that somebody is reading or copying.
  const isPaused = text !== null && (isScrolledUp || isSelected);
  const state = isPaused ? "paused while you scroll or select" : "live";
  setText(element("output-state"), text === null ? "needs the operator's token" : state);
  if (isPaused) return;
  setText(output, text === "" ? "It has written nothing yet." : (text ?? "").slice(-OUTPUT_CHARACTERS));
  output.scrollTop = output.scrollHeight;
  followedTo = output.scrollTop;
}

/** @param {string} id @returns {(error: Error) => void} A function that shows a refusal in that element. */
function refusalIn(id) {
  return (error) => error instanceof Refusal && setText(element(id), error.message);
}

const refreshActor = poll(
  REFRESH_MS,
  async () => chosen && (await call(`actors/${encodeURIComponent(chosen)}`)).json(),
  showActor,
  refusalIn("detail-facts"),
);

const refreshOutput = poll(
  REFRESH_MS,
  async () => {
    if (!chosen || !isOperator) return null;
    return (await call(`logs/${encodeURIComponent(chosen)}?plain&lines=${OUTPUT_LINES}`)).text();
  },
  showOutput,
  refusalIn("output"),
);

/** @param {string} message @param {boolean} isBad */
function showResult(message, isBad = false) {
  setText(element("result"), withQuotes(message));
  element("result").classList.toggle("bad", isBad);
}

/** @param {"wake" | "sleep" | "restart"} action @param {boolean} isForced */
async function act(action, isForced = false) {
  const own = { action };
  lastAction = own;
  if (isForced) element(action).focus();
  element("force").hidden = true;
  showResult(UNDER_WAY[action]);
  const path = `actions/${action}/${encodeURIComponent(chosen)}${isForced ? "?force" : ""}`;
  const { outcome, message } = await call(path, { method: "POST", timeoutMs: ACTION_TIMEOUT_MS })
    .then((response) => response.json())
    .catch((error) => ({
      outcome: "failed",
      message: error instanceof Refusal ? error.message : "The coordinator did not answer.",
    }));
  refreshList();
  if (lastAction !== own) return;
  showResult(message, outcome === "failed" || outcome === "busy");
  setText(element("force"), `Force the ${action}, and cut open requests`);
  element("force").hidden = outcome !== "busy";
  refreshActor();
}

/** Opens the panel for an actor, or closes it. @param {?string} actor */
export function choose(actor) {
  if (actor === chosen) return;
  chosen = actor;
  lastAction = null;
  element("detail").hidden = !actor;
  element("force").hidden = true;
  element("detail-link").hidden = true;
  for (const id of ["detail-state", "detail-facts", "result", "history", "output"]) setText(element(id), "");
  setText(element("detail-title"), actor ?? "");
  if (actor) element("detail-title").focus();
  refreshActor();
  refreshOutput();
}

/** Turns the buttons and the output on or off. @param {boolean} hasRightToken */
export function setOperator(hasRightToken) {
  for (const action of Object.keys(UNDER_WAY)) setEnabled(element(action), hasRightToken);
  if (isOperator === hasRightToken) return;
  isOperator = hasRightToken;
  refreshOutput();
}

for (const action of Object.keys(UNDER_WAY)) onPress(action, () => act(action));
onPress("force", () => act(lastAction.action, true));
