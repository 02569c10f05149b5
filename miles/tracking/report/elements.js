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

function setOptions(select, texts, fallback) {
  const before = select.value;
  select.replaceChildren(...texts.map((text) => new Option(text, text)));
  select.value = texts.includes(before) ? before : (fallback ?? texts[0]);
  return select;
}

function dot(color) {
  const element = el("span.dot");
  element.style.background = color;
  return element;
}

function figure(value) {
  if (value === null || value === undefined) return "–";
  return Number.isInteger(value) ? value.toLocaleString("en") : String(Number(value.toPrecision(3)));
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
