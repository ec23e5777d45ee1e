// Keeps a live page current by asking for it again, and says so whenever it is not current.
// The error page of an outage asks again too, and gives way to the page that was wanted.
// Every page works without this.
const main = document.querySelector("main");
const stale = document.getElementById("stale");
const CONTROLS = "a, button, summary";
const GRACE = 5000; // milliseconds by which a refresh may be late
const RETRY = 2000; // milliseconds between tries during an outage
let shown = document.getElementById("content").cloneNode(true);
let confirmed = Date.now(); // when what is shown was last known to be current
let answered = confirmed;
let asking = false;
let failed = false;
let pending = null; // the newest answer, while it has not been shown
let moved = 0;

function tick() {
  if (pending) show(pending);
  const interval = Number(main.dataset.live) * 1000;
  const waiting = outage() && document.getElementById("back").hidden;
  const pause = waiting || (failed && interval) ? RETRY : interval;
  if (pause && !asking && !document.hidden && Date.now() - answered >= pause) ask();
  const current = !interval || (!failed && Date.now() - confirmed < interval + GRACE);
  document.body.classList.toggle("current", current);
  stale.hidden = current;
  const cause = failed ? "failed" : pending ? "held" : "late";
  for (const text of stale.querySelectorAll("[data-cause]")) text.hidden = text.dataset.cause !== cause;
}

function outage() {
  return document.getElementById("outage");
}

function ask() {
  const request = new XMLHttpRequest();
  request.open("GET", outage()?.dataset.probe ?? location.href);
  request.setRequestHeader("X-Live", "1");
  request.responseType = "document";
  request.timeout = 30000;
  request.onloadend = () => {
    asking = false;
    answered = Date.now();
    const page = request.response?.getElementById("content") ? request.response : null;
    if (outage()) {
      recover(page, request.status);
    } else {
      failed = request.status !== 200 || !page;
      pending = failed ? null : page;
      const why = page?.querySelector("#content [role=alert] strong")?.textContent;
      document.getElementById("why").textContent = why ?? "The tower gave no page: reload to see why.";
    }
    tick();
  };
  asking = true;
  request.send();
}

function recover(page, status) {
  if (page && !outage().dataset.probe) {
    pending = page;
  } else if (page ? !page.getElementById("outage") : status === 200) {
    document.getElementById("back").hidden = false; // after a form, or for a file to save
  }
}

function show(page) {
  const fresh = page.getElementById("content");
  const live = page.querySelector("main").dataset.live;
  if (!fresh.isEqualNode(shown)) {
    // Not under a hand that is on its way to a button, nor while text is selected.
    if (Date.now() - moved < 500 || !getSelection().isCollapsed) return;
    replace(fresh);
  }
  main.dataset.live = live;
  document.title = page.title;
  document.getElementById("as-of").replaceWith(page.getElementById("as-of"));
  confirmed = answered;
  pending = null;
}

function replace(fresh) {
  const old = document.getElementById("content");
  shown = fresh.cloneNode(true);
  const focused = old.contains(document.activeElement) && document.activeElement;
  const open = [...old.querySelectorAll("details")].map((details) => details.open);
  fresh.querySelectorAll("details").forEach((details, n) => (details.open = open[n] ?? details.open));
  old.replaceWith(fresh);
  if (focused) {
    const same = [...fresh.querySelectorAll(CONTROLS)].find((control) => control.isEqualNode(focused));
    (same || main).focus({ preventScroll: true });
  }
}

for (const kind of ["pointermove", "pointerdown"]) addEventListener(kind, () => (moved = Date.now()));
// The second click of a double click can land on the next page, where Resume has replaced Suspend.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
});
document.addEventListener("visibilitychange", tick);
setInterval(tick, 250);
tick();
