// Where each culprit's error lies. The scale is logarithmic, over the decades below the largest error.

const RAMP = [[247, 248, 250], [253, 219, 160], [240, 120, 60], [165, 15, 40]];
const NOT_FINITE = "#7b2fe0";
const DECADES = 2;

function heatColour(value, most) {
  if (value === Infinity) return NOT_FINITE;
  const share = value > 0 ? Math.max(0, 1 + Math.log10(value / most) / DECADES) : 0;
  const position = share * (RAMP.length - 1);
  const stop = Math.min(Math.floor(position), RAMP.length - 2);
  return `rgb(${RAMP[stop].map((from, k) => Math.round(from + (RAMP[stop + 1][k] - from) * (position - stop)))})`;
}

function ends(...parts) {
  const row = element("div", "ends");
  row.append(...parts.map((part) => (typeof part === "string" ? element("span", "", part) : part)));
  return row;
}

for (const holder of document.querySelectorAll(".heat")) {
  const map = data.heatMaps[holder.dataset.index];
  const cells = map.cells.map((row) => row.map(numeric));
  if (!cells.length || !cells[0].length) continue;
  const most = Math.max(0, ...cells.flat().filter(Number.isFinite));
  const canvas = element("canvas");
  [canvas.width, canvas.height] = [cells[0].length, cells.length];
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", "Heat map of the error");
  const pen = canvas.getContext("2d");
  cells.forEach((row, r) =>
    row.forEach((value, c) => {
      pen.fillStyle = heatColour(value, most);
      pen.fillRect(c, r, 1, 1);
    }),
  );
  canvas.onmousemove = (event) => {
    const cell = (offset, size, count) => Math.max(0, Math.min(count - 1, Math.floor((offset / size) * count)));
    const r = cell(event.offsetY, canvas.clientHeight, canvas.height);
    const c = cell(event.offsetX, canvas.clientWidth, canvas.width);
    const [row, column] = [(r * map.rows) / canvas.height, (c * map.columns) / canvas.width].map(Math.floor);
    canvas.title = `near row ${row}, column ${column}: ${figure(cells[r][c])}`;
  };
  const ramp = element("span", "ramp");
  ramp.style.background = `linear-gradient(to right, ${RAMP.map((stop) => `rgb(${stop})`)})`;
  holder.append(
    ends("Where the error is", `${grouped(map.rows)} × ${grouped(map.columns)}`),
    canvas,
    ends("column 0", `${map.columns - 1}`),
  );
  if (most) holder.append(ends(`≤ ${figure(most / 10 ** DECADES)}`, ramp, `${figure(most)} × the golden's RMS`));
  if (cells.flat().includes(Infinity)) {
    const key = element("div", "dot", "stray NaN or infinity");
    key.style.setProperty("--tone", NOT_FINITE);
    holder.append(key);
  }
}
