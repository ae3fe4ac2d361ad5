// The page's calls to the coordinator, and the operator's token that goes with them.
//
// The token is kept in sessionStorage, which belongs to this origin and this tab. A cookie would not
// do: the browser would send it to every other port on this host, and so to the actors.

const TIMEOUT_MS = 5000;
const TOKEN_KEY = "rouse-token";

/**
 * @typedef {{at_ms: number, what: string, call_ms: ?number, ready_ms: ?number, trigger: ?string,
 *   reason: ?string, error: ?string}} HistoryEntry
 * @typedef {{asleep_ms: number, known_ms: number}} TimeAsleep
 * @typedef {{actor: string, state: string, in_use: boolean, unused_ms: ?number, sleeps_in_ms: ?number,
 *   note: ?string, link?: string, time_asleep?: TimeAsleep, history?: HistoryEntry[],
 *   start?: {waited_ms: number, obstacle: string, fix: ?string}}} Actor
 */

/** The coordinator has answered, and its status is not one of success. */
export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Keeps the token for this tab's later calls. @param {string} token */
export function keepToken(token) {
  // A header is made of bytes, which a script has to write as one character each.
  const bytes = new TextEncoder().encode(token.trim().replaceAll(/\p{Cc}/gu, ""));
  sessionStorage.setItem(TOKEN_KEY, String.fromCharCode(...bytes.subarray(0, 4096)));
}

/** @returns {boolean} Whether this tab has been given a token, right or wrong. */
export function hasToken() {
  return Boolean(sessionStorage.getItem(TOKEN_KEY));
}

/**
 * Calls the coordinator, and throws a `Refusal` unless it answers with success.
 * @param {string} path @param {{method?: string, timeoutMs?: number}} options
 * @returns {Promise<Response>}
 */
export async function call(path, { method = "GET", timeoutMs = TIMEOUT_MS } = {}) {
  const headers = hasToken() ? { authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}` } : {};
  const response = await fetch(path, { method, headers, signal: AbortSignal.timeout(timeoutMs) });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response;
}

/**
 * Calls `load` again and again while the page is visible, and passes on each result. Returns a
 * function that loads at once, and drops the result of any call that is under way.
 * @template T
 * @param {number} intervalMs @param {() => Promise<T>} load @param {(result: T) => void} show
 * @param {(error: Error) => void} showFailure @returns {() => void}
 */
export function poll(intervalMs, load, show, showFailure) {
  let newest = 0;
  let timer;
  const refresh = async () => {
    clearTimeout(timer);
    const own = ++newest;
    const showOutcome = await load().then(
      (result) => () => show(result),
      (error) => () => showFailure(error),
    );
    if (own !== newest) return;
    timer = setTimeout(() => document.hidden || refresh(), intervalMs);
    showOutcome();
  };
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  refresh();
  return refresh;
}
