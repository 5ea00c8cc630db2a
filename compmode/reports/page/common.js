"use strict";
// Names come from the model, so they reach the page through textContent alone.

const data = JSON.parse(document.getElementById("data").textContent);
const { sites, calls } = data;
const total = calls.site.length;
const manyRuns = Object.keys(data.runs).length > 1;
const SEVERITY = ["ok", "imprecise", "fallback", "known", "unchecked", "drifted", "culprit"];

const byId = (id) => document.getElementById(id);
const siteOf = (i) => sites[calls.site[i]];
const grouped = (n) => n.toLocaleString("en-US");

// JSON has no infinity or NaN, so those come as strings.
const numeric = (value) => (typeof value === "string" ? Infinity : value);
for (const key of ["local", "drift", "stepSize"]) calls[key] = calls[key].map(numeric);

function figure(value) {
  if (value === null) return "";
  if (value === Infinity) return "inf";
  return value === 0 ? "0" : value >= 0.01 && value < 100 ? value.toPrecision(2) : value.toExponential(1);
}

function element(tag, className, text) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  if (text !== undefined) made.textContent = text;
  return made;
}

function describeCall(i) {
  const site = siteOf(i);
  const run = manyRuns ? `${data.runs[site.run]}, ` : "";
  return `${run}call ${calls.call[i]}: ${site.op}${site.module && ` in ${site.module}`}`;
}

const shortRun = (run) => (run in data.ranks ? `rank ${data.ranks[run]}` : `run ${run}`);
