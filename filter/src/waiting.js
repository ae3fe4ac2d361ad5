// This script runs in the waiting page. It polls the page's own address with `x-rouse-wait`, which
// the gateway holds and answers by itself, and reloads the page once the actor is ready.
(async (actor, heldMs) => {
  const began = Date.now() - heldMs;
  const show = (id, text) => {
    const element = document.getElementById(`rouse-${id}`);
    if (element) element.textContent = text;
  };
  const tick = () => show("elapsed", `${Math.floor((Date.now() - began) / 1000)} s`);
  const clock = setInterval(tick, 250);
  const headers = { "x-rouse-wait": "1", "x-rouse-hold-ms": "10000" };
  for (;;) {
    try {
      const reply = await fetch(location.href, { headers, cache: "no-store", redirect: "manual" });
      const reason = reply.headers.get("x-rouse-reason");
      // A 502 or above with no reason does not mean that the actor is ready, since a proxy in front
      // may answer for a gateway that is restarting.
      if (!reason && reply.status < 502) return location.reload();
      show("status", (await reply.json()).title);
      if (reply.status !== 503 && reply.status !== 504) {
        clearInterval(clock);
        document.title = `${actor} failed to start`;
        show("title", document.title);
        return show("elapsed", reason);
      }
    } catch {
      show("status", "The gateway is not answering.");
    }
    await new Promise((resolve) => setTimeout(resolve, 250));
  }
})(document.currentScript.dataset.actor, Number(document.currentScript.dataset.heldMs));
