// The entry point of the status page. It reads the address's fragment, which can name an actor, checks
// the operator's token, and handles the keys that work anywhere on the page.
//
// `list.js`, `detail.js` and `replica.js` each keep one part of the page up to date.

import { call, hasToken, keepToken, poll, Refusal } from "./api.js";
import { choose, setOperator } from "./detail.js";
import { element, onPress, setText } from "./dom.js";
import { markChosen } from "./list.js";
import { followReplica } from "./replica.js";
import { withQuotes } from "./words.js";

const TOKEN_CHECK_MS = 5000;

/** @param {string} typed A token, or a link that holds one. @returns {string} The token. */
function tokenIn(typed) {
  const userName = typed.match(/https?:\/\/([\w%]+)@/)?.[1];
  return userName ? decodeURIComponent(userName) : typed;
}

/** Shows the actor that the fragment names, or the list alone if it names none. */
function showChosen() {
  const actor = new URLSearchParams(location.hash.slice(1)).get("actor") || null;
  choose(actor);
  markChosen(actor);
}

function closeDetail() {
  if (element("detail").hidden) return;
  history.pushState(null, "", location.pathname);
  showChosen();
}

/** @param {?Refusal} refusal Why the token does not work, or null if it does. */
function showAccess(refusal) {
  const mayEnterOne = refusal?.status === 401;
  const isWrong = mayEnterOne && hasToken();
  setOperator(!refusal);
  element("locked").hidden = !refusal;
  element("token-form").hidden = !mayEnterOne;
  const why = withQuotes(refusal?.message ?? "");
  setText(element("locked-why"), isWrong ? `That token is wrong or out of date. ${why}` : why);
}

setOperator(false);
showChosen();
followReplica();
const checkToken = poll(
  TOKEN_CHECK_MS,
  () => call("operator"),
  () => showAccess(null),
  (error) => error instanceof Refusal && showAccess(error),
);

addEventListener("hashchange", showChosen);

element("token-form").addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(tokenIn(element("token").value));
  element("token").value = "";
  checkToken();
});

onPress("close", closeDetail);

addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape") closeDetail();
  if (event.key === "/") {
    event.preventDefault();
    if (!element("search").checkVisibility()) closeDetail();
    element("search").focus();
  }
});
