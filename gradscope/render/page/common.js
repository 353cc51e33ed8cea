"use strict";
// What all the page's scripts share. Users' text enters the page as text nodes only.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function numberText(value, digits = 4) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(digits)).toExponential().replace("+", "");
  return Number(size >= 1000 ? Math.round(value) : value.toPrecision(digits)).toLocaleString("en", { maximumFractionDigits: 9 });
}

function iterationText(iteration) {
  const step = data.steps[iteration];
  return iteration.toLocaleString("en") + (step === undefined ? "" : ` (after step ${step.toLocaleString("en")})`);
}

/** The position that a key moves to in a list, or undefined for another key. */
function movedBy(key, position, length) {
  const target = { ArrowLeft: position - 1, ArrowRight: position + 1, PageUp: position - 10, PageDown: position + 10, Home: 0, End: length - 1 }[key];
  return target === undefined ? undefined : Math.max(0, Math.min(length - 1, target));
}

function setUpTheme() {
  const classes = document.documentElement.classList;
  const key = "gradscope-theme";
  let chosen = null;
  try {
    chosen = localStorage.getItem(key);
  } catch {} // a sandboxed frame has no storage
  classes.toggle("dark", chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches);
  byId("theme").onclick = () => {
    const isDark = classes.toggle("dark");
    window.dispatchEvent(new Event("themechange"));
    try {
      localStorage.setItem(key, isDark ? "dark" : "light");
    } catch {}
  };
}

setUpTheme();

// The address names the chosen finding, so the links to sections only scroll.
for (const link of all("header nav a")) {
  link.onclick = (event) => {
    event.preventDefault();
    const section = document.querySelector(link.hash);
    section.tabIndex = -1;
    section.focus({ preventScroll: true });
    section.scrollIntoView();
  };
}
