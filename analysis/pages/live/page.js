// Keeps the page in step with its address and with the runs. Every control only changes the address, and the server
// renders what follows from it.
"use strict";

const POLL_MS = 1000;
const SLOW_MS = 5000;
const BAD_ADDRESS = 400;
const screenRoot = document.getElementById("screen");
let newestRequest = 0;
let shownHtml = "";
let shownQuery = location.search;
let typing; // The timer of text or a drag that is not in the address yet.
let timer;

async function ask(path, extra = {}) {
  const query = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(extra)) query.set(name, value);
  let response;
  try {
    response = await fetch(`${path}?${query}`);
  } catch {
    throw new Error("milepost view does not answer. If it has ended, start it again and open the address it prints.");
  }
  const text = await response.text();
  if (!response.ok) throw new Error(text, { cause: response.status });
  return text;
}

function tell(problem, status) {
  const banner = document.getElementById("problem");
  banner.hidden = !problem;
  banner.lastElementChild.hidden = status !== BAD_ADDRESS;
  if (banner.firstElementChild.textContent !== problem) banner.firstElementChild.textContent = problem;
}

async function refresh() {
  clearTimeout(timer);
  const request = ++newestRequest;
  const slow = setTimeout(() => request === newestRequest && tell("Still reading the runs…"), SLOW_MS);
  const [html, problem] = await ask("screen").then((text) => [text], (error) => [shownHtml, error]);
  clearTimeout(slow);
  if (request !== newestRequest) return; // The address has changed meanwhile.
  tell(problem?.message ?? "", problem?.cause);
  if (!problem) shownQuery = location.search;
  if (html !== shownHtml) {
    const template = document.createElement("template");
    template.innerHTML = shownHtml = html;
    const wasOpen = screenRoot.querySelector(".member.open");
    morphChildren(screenRoot, template.content);
    const open = screenRoot.querySelector(".member.open");
    if (open !== wasOpen) open?.scrollIntoView({ block: "nearest" });
  }
  screenRoot.removeAttribute("aria-busy");
  screenRoot.dispatchEvent(new Event("refreshed"));
  const isReading = screenRoot.querySelector("#reading") && !problem;
  if (!document.hidden) timer = setTimeout(refresh, isReading ? 0 : POLL_MS);
}

// Changes only what differs, so that focus, selected text, scrolling and drawn charts survive.
function morphChildren(parent, wanted) {
  const byId = new Map([...parent.children].filter((child) => child.id).map((child) => [child.id, child]));
  const wantedIds = new Set([...wanted.children].map((child) => child.id));
  for (const [id, child] of byId) if (!wantedIds.has(id)) child.remove();
  let place = parent.firstChild;
  for (const node of [...wanted.childNodes]) {
    const old = node.id ? byId.get(node.id) : place && !place.id && place;
    if (!old || old.nodeName !== node.nodeName) {
      parent.insertBefore(node, place);
      continue;
    }
    if (old === place) place = place.nextSibling;
    else parent.insertBefore(old, place);
    morph(old, node);
  }
  while (place) {
    const spare = place;
    place = place.nextSibling;
    spare.remove();
  }
}

function morph(old, node) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
    return;
  }
  if (node.matches(".drawing")) return; // charts.js owns what is in it.
  if (old.nodeName === "DETAILS") node.open = old.open;
  const { value, checked } = node;
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  morphChildren(old, node);
  if (old.type === "checkbox") old.checked = checked;
  else if (old.matches("input, select") && old.value !== value && !typing) old.value = value;
}

// "" gives a field its default. All that is typed or dragged in one go, in the control `editing`, is one step for Back.
function change(fields, editing = null) {
  const query = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(fields)) {
    query.delete(name);
    for (const one of value === "" ? [] : [value].flat()) query.append(name, one);
  }
  history[editing && history.state === editing ? "replaceState" : "pushState"](editing, "", `?${query}`);
  screenRoot.setAttribute("aria-busy", "true");
  refresh();
}

// A link holds the whole view that it was rendered for. Taking only what it changes keeps any change made since.
function follow(link) {
  const [shown, wanted] = [shownQuery, link.search].map((query) => new URLSearchParams(query));
  const differs = (name) => JSON.stringify(shown.getAll(name)) !== JSON.stringify(wanted.getAll(name));
  const names = [...shown.keys(), ...wanted.keys()].filter(differs);
  change(Object.fromEntries(names.map((name) => [name, wanted.getAll(name)])));
}

const isContinuous = (control) => control.type === "search" || control.type === "range";

function onControl(control) {
  const { name, value } = control;
  const fields = Object.fromEntries((control.dataset.resets ?? "").split(" ").filter(Boolean).map((one) => [one, ""]));
  if (name === "flip") {
    const names = new URLSearchParams(location.search).getAll(name);
    fields[name] = names.includes(value) ? names.filter((one) => one !== value) : [...names, value];
  } else if (name === "column") {
    fields[name] = [...JSON.parse(control.dataset.columns), value];
    control.value = "";
  } else if (control.type === "checkbox") {
    fields[name] = control.checked ? control.dataset.on ?? "" : control.dataset.off ?? "";
  } else if (control.type === "range") {
    const steps = JSON.parse(control.dataset.steps);
    fields[name] = Number(value) === steps.length - 1 ? "" : steps[value]; // The last follows a live run.
  } else {
    fields[name] = value;
  }
  change(fields, isContinuous(control) ? name : null);
}

screenRoot.addEventListener("input", ({ target }) => {
  if (!isContinuous(target)) return;
  clearTimeout(typing);
  const apply = () => {
    typing = undefined;
    onControl(target);
  };
  typing = setTimeout(apply, target.type === "range" ? 20 : 250);
});
screenRoot.addEventListener("change", ({ target }) => isContinuous(target) || onControl(target));

const enlarge = (picture) => (document.fullscreenElement ? document.exitFullscreen() : picture.requestFullscreen());

screenRoot.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="?"]');
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    follow(link);
  }
  if (event.target.matches(".card img")) enlarge(event.target);
  const copy = event.target.closest("button.copy");
  if (copy) {
    const command = copy.previousElementSibling;
    getSelection().selectAllChildren(command);
    navigator.clipboard?.writeText(command.textContent);
  }
});

document.addEventListener("keydown", (event) => {
  if (event.target.matches("input:not([type=checkbox], [type=range]), select") || event.ctrlKey || event.metaKey) return;
  if (event.key === "Enter" && event.target.matches(".card img")) enlarge(event.target);
  const target = screenRoot.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  if (!target || event.altKey) return;
  event.preventDefault();
  target.focus();
  target.click();
});

addEventListener("popstate", refresh);
document.addEventListener("visibilitychange", refresh);
screenRoot.querySelector(".member.open")?.scrollIntoView();
timer = setTimeout(refresh, POLL_MS);
