// Local error and drift along the run, on a log scale with a lane each for zero and infinity.

function plot(canvas, values) {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`) || style.getPropertyValue("--known");
  const [width, height, ratio] = [canvas.clientWidth, canvas.clientHeight, devicePixelRatio];
  [canvas.width, canvas.height] = [width * ratio, height * ratio];
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  pen.fillStyle = colour("muted");
  if (values.every((value) => value === null)) {
    pen.fillText("not measured in this run", 46, height / 2);
    return;
  }

  let [least, most] = [Infinity, 0];
  for (const series of [values, calls.stepSize]) {
    for (const value of series) {
      if (value > 0 && value < Infinity) [least, most] = [Math.min(least, value), Math.max(most, value)];
    }
  }
  const high = most ? Math.ceil(Math.log10(most)) : 0;
  const low = Math.min(high - 2, most ? Math.floor(Math.log10(least)) : 0);
  const hasInfinity = values.includes(Infinity);
  const [left, right, top, zero] = [46, width - 10, hasInfinity ? 24 : 10, height - 24];
  const bottom = zero - 16;
  const x = (i) => left + ((i + 0.5) / total) * (right - left);
  const y = (v) =>
    v === 0 ? zero : v === Infinity ? 8 : bottom - ((Math.log10(v) - low) / (high - low)) * (bottom - top);

  const lines = hasInfinity ? [[0, "0"], [Infinity, "inf"]] : [[0, "0"]];
  for (let power = high; power >= low; power -= Math.ceil((high - low) / 5)) {
    lines.push([10 ** power, power ? `1e${power}` : "1"]);
  }
  pen.textAlign = "right";
  for (const [value, label] of lines) {
    pen.fillStyle = colour("line");
    pen.fillRect(left, Math.round(y(value)), right - left, 1);
    pen.fillStyle = colour("muted");
    pen.fillText(label, left - 8, y(value));
  }
  pen.textAlign = "center";
  const ticks = Math.min(total, Math.max(1, Math.floor(width / 170)));
  for (let tick = 0; tick < ticks; tick++) {
    const i = Math.floor(((tick + 0.5) / ticks) * total);
    pen.fillText(`${manyRuns ? `${shortRun(siteOf(i).run)}, ` : ""}call ${grouped(calls.call[i])}`, x(i), height - 7);
  }

  // One mark per pixel and status: a long run has many calls in each.
  const marks = new Map(["step", ...SEVERITY].map((status) => [status, new Map()]));
  const mark = (status, i, value) => {
    if (!marks.has(status)) marks.set(status, new Map());
    marks.get(status).set(Math.round(x(i)) * 1024 + Math.round(y(value)), i);
  };
  for (let i = 0; i < total; i++) {
    if (calls.stepSize[i]) mark("step", i, calls.stepSize[i]);
    if (values[i] !== null) mark(siteOf(i).status, i, values[i]);
  }
  const span = Math.max(1, (right - left) / total);
  for (const i of marks.get("step").values()) pen.fillRect(x(i) - span / 2, Math.round(y(calls.stepSize[i])), span, 1);
  marks.delete("step");
  for (const [status, found] of marks) {
    pen.fillStyle = colour(status);
    const radius = status === "culprit" ? (found.size > 200 ? 2.5 : 4.5) : total > 1000 ? 1.2 : 2.8;
    for (const i of found.values()) {
      pen.beginPath();
      pen.arc(x(i), y(values[i]), radius, 0, 2 * Math.PI);
      pen.fill();
    }
  }

  function nearest(event) {
    let [best, distance] = [null, Infinity];
    for (const found of marks.values()) {
      for (const i of found.values()) {
        const d = (x(i) - event.offsetX) ** 2 + (y(values[i]) - event.offsetY) ** 2;
        if (d <= distance) [best, distance] = [i, d];
      }
    }
    return best;
  }
  canvas.onmousemove = (event) => {
    const i = nearest(event);
    byId("pointed").textContent = `${describeCall(i)}, ${figure(values[i])}`;
  };
  canvas.onclick = (event) => table.reveal(nearest(event));
}

function drawPlots() {
  plot(byId("plot-local"), calls.local);
  plot(byId("plot-drift"), calls.drift);
}

if (sites.length) {
  drawPlots();
  addEventListener("resize", drawPlots);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawPlots);
}
