"use strict";

// Every string enters the page through `append`, which makes text of it. Nothing is ever parsed as HTML.
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

function table(titles, rows) {
  const head = el("thead", el("tr", titles.map((title) => el("th", title))));
  const body = el("tbody", rows.map((cells) => el("tr", cells.map((cell) => el("td", cell)))));
  return el("div.scrolls", el("table", head, body));
}

// In a narrow window, each cell gets a line of its own.
function stackingTable(titles, rows) {
  const view = table(titles, rows);
  view.classList.add("stacks");
  for (const cell of view.querySelectorAll("td")) cell.dataset.title = titles[cell.cellIndex];
  return view;
}

// What the reader has chosen is kept with the page's entry in the history, so that Back and a reload bring it back.
const choices = history.state ?? {};
addEventListener("hashchange", () => history.replaceState(choices, ""));

function control(tag, name, properties = {}) {
  const element = Object.assign(el(tag), { name }, properties);
  const state = element.type === "checkbox" ? "checked" : "value";
  element.setAttribute("autocomplete", "off"); // Or the browser puts an old value back, and tells no script.
  if (name in choices) element[state] = choices[name];
  element.addEventListener("input", () => {
    choices[name] = element[state];
    history.replaceState(choices, "");
  });
  return element;
}

function setOptions(select, texts, fallback) {
  select.replaceChildren(...texts.map((text) => new Option(text, text)));
  select.value = texts.includes(choices[select.name]) ? choices[select.name] : (fallback ?? texts[0]);
  return select;
}

function dot(color) {
  const element = el("span.dot");
  element.style.background = color;
  return element;
}

function figure(value, digits = 3) {
  if (value === null || value === undefined) return "–";
  return Number.isInteger(value) ? value.toLocaleString("en") : String(Number(value.toPrecision(digits)));
}

// A metric's value, with its standard error if it has one.
function measured({ value, error }, digits) {
  if (value === null) return "NaN";
  return figure(value, digits) + (Number.isFinite(error) ? ` ± ${figure(error, 2)}` : "");
}

function counted(count, one, several = `${one}s`) {
  return `${figure(count)} ${count === 1 ? one : several}`;
}

function percent(share) {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
}

function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
  return seconds < 7200 ? `${figure(seconds / 60)} min` : `${figure(seconds / 3600)} h`;
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

function union(lists) {
  return [...new Set(lists.flat())];
}

// Compares numbers, or texts that may be numbers. What is missing comes last in either direction.
function ordering(valueOf, direction = 1) {
  return (one, other) => {
    const [a, b] = [valueOf(one) ?? null, valueOf(other) ?? null];
    if (a === null || b === null) return (a === null) - (b === null);
    return direction * (Number.isNaN(a - b) ? String(a).localeCompare(b, "en", { numeric: true }) : a - b);
  };
}
