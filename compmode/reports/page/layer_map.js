// The difference between two runs in each module's output at each token, on a logarithmic scale.

if (data.layerMap) {
  const { layers, tokens } = data.layerMap;
  const cells = data.layerMap.cells.map((row) => row.map(numeric));
  const most = cells.flat().filter(Number.isFinite).reduce((a, b) => Math.max(a, b), 0);
  const canvas = element("canvas");
  [canvas.width, canvas.height] = [tokens.length, layers.length];
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", "The difference by layer and token");
  const pen = canvas.getContext("2d");
  cells.forEach((row, r) =>
    row.forEach((value, c) => {
      pen.fillStyle = value < 0 ? "#c9cdd4" : heatColour(value, most);
      pen.fillRect(c, r, 1, 1);
    }),
  );
  const pointed = element("span", "", "relative L2; grey was not compared");
  canvas.onmousemove = (event) => {
    const cell = (offset, size, count) => Math.max(0, Math.min(count - 1, Math.floor((offset / size) * count)));
    const r = cell(event.offsetY, canvas.clientHeight, layers.length);
    const c = cell(event.offsetX, canvas.clientWidth, tokens.length);
    pointed.textContent = `${layers[r]}, ${tokens[c]}: ${cells[r][c] < 0 ? "not compared" : figure(cells[r][c])}`;
  };
  const names = element("div", "names");
  names.append(...layers.map((layer) => element("code", "", layer)));
  const ramp = element("span", "ramp");
  ramp.style.background = `linear-gradient(to right, ${RAMP.map((stop) => `rgb(${stop})`)})`;
  const scale = most ? ends(`≤ ${figure(most / 10 ** DECADES)}`, ramp, figure(most)) : ends("all are equal");
  const right = element("div");
  canvas.style.height = `${layers.length * 14}px`;
  right.append(canvas, ends(tokens[0], pointed, tokens.at(-1)), scale);
  document.getElementById("layer-map").append(names, right);
}
