// Helpers that change the page. Text from an actor, a backend or a client is only ever set as
// textContent, so it cannot become markup.

/** @param {string} id @returns {HTMLElement} */
export function element(id) {
  return document.getElementById(id);
}

/**
 * Sets an element's text. Text that has not changed is left alone, which keeps a selection in it and
 * keeps a screen reader from repeating it.
 * @param {Element} target @param {string} text
 */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Shows an actor's state as a coloured badge. @param {HTMLElement} badge @param {string} state */
export function setState(badge, state) {
  setText(badge, state);
  badge.dataset.state = state;
}

/**
 * Points a link at an actor, or hides the link if the actor has no address.
 * @param {HTMLAnchorElement} anchor @param {string} actor @param {string | undefined} url
 */
export function setLink(anchor, actor, url) {
  anchor.hidden = !url;
  anchor.href = url ?? "#";
  anchor.title = url ?? "";
  anchor.ariaLabel = `Open ${actor}`;
}

/**
 * Makes a button usable or not. The attribute `disabled` would take the keyboard's focus away.
 * @param {HTMLElement} button @param {boolean} isEnabled
 */
export function setEnabled(button, isEnabled) {
  button.ariaDisabled = `${!isEnabled}`;
}

/** Calls `act` when an enabled button is pressed. @param {string} id @param {() => void} act */
export function onPress(id, act) {
  element(id).addEventListener("click", () => {
    if (element(id).ariaDisabled !== "true") act();
  });
}
