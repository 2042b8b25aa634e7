// The budget map under the pointer. Every number comes from the kernel's arrays.

const SIDE = 400; // of the map, in the SVG's units
const COLOURS = { good: "#009E73", bad: "#D55E00", info: "#56B4E9" };
const LABEL = "font-size:11px;fill:currentColor";

const PAGE = `
<div style="display:flex;flex-wrap:wrap;gap:8px 18px;font-size:13px;color:var(--jp-widgets-color,inherit)">
  <svg data-part="map" viewBox="-52 -8 470 448" role="img" aria-label="Verdict by width and height"
       style="flex:1 1 300px;max-width:470px;touch-action:none;user-select:none">
    <image data-part="plane" width="${SIDE}" height="${SIDE}" style="cursor:crosshair"/>
    <g data-part="axes" pointer-events="none"></g>
    <g pointer-events="none" stroke="#222">
      <circle data-part="chosen" r="7" fill="#F0E442" stroke-width="2"/>
      <path data-part="cross" stroke-dasharray="3 3"/>
    </g>
  </svg>
  <div style="flex:1 1 280px;max-width:430px;min-width:0">
    <div data-part="verdict" role="status" style="font-size:15px;font-weight:bold;padding:4px 10px;
         border-left:5px solid;background:rgba(128,128,128,.12);white-space:nowrap;overflow:hidden"></div>
    <div data-part="caveat" style="margin:4px 0"></div>
    <div data-part="numbers" style="margin:4px 0;height:2.8em;line-height:1.4"></div>
    <svg viewBox="0 0 400 14" style="display:block;width:100%">
      <rect width="400" y="3" height="8" fill="rgba(128,128,128,.25)"/>
      <rect data-part="charge" y="3" height="8"/>
      <rect data-part="budget" width="2" height="14" fill="currentColor"/>
    </svg>
    <svg viewBox="0 0 400 300" style="display:block;width:100%;margin-top:6px" role="img"
         aria-label="The grid on the image">
      <rect data-part="padding" fill="rgba(128,128,128,.3)"/>
      <rect data-part="blank" fill="#B0C4D6"/>
      <image data-part="photo" preserveAspectRatio="none"/>
      <path data-part="halo" stroke="white" fill="none"/>
      <path data-part="grid" stroke="#222" fill="none"/>
    </svg>
  </div>
</div>
<div data-part="help" style="font-size:12px;opacity:.8;color:var(--jp-widgets-color,inherit)"></div>`;

function set(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

function add(parent, tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  node.textContent = text;
  return parent.appendChild(set(node, attributes));
}

function floats(view) {
  return new Float32Array(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));
}

class Plane {
  constructor(sent) {
    Object.assign(this, sent);
    this.arrays = Object.fromEntries(Object.entries(sent.arrays).map(([k, v]) => [k, floats(v)]));
    this.count = sent.sides.length;
    this.most = this.arrays.charge.reduce((a, b) => Math.max(a, b), 1);
  }

  // Returns where a side of this many pixels is along an axis.
  place(side) {
    const [low, high] = [this.sides[0], this.sides.at(-1)];
    const share = Math.log(Math.max(side, low) / low) / Math.log(high / low);
    return ((0.5 + share * (this.count - 1)) / this.count) * SIDE;
  }

  index(place) {
    return Math.min(this.count - 1, Math.max(0, Math.floor((place / SIDE) * this.count)));
  }

  at(x, y) {
    const [column, row] = [this.index(x), this.index(SIDE - y)];
    const point = { width: this.sides[column], height: this.sides[row] };
    for (const name in this.arrays) point[name] = this.arrays[name][row * this.count + column];
    return point;
  }

  // Draws the cost in blue, hatches where it fails, and a white line where the grid changes.
  picture() {
    const size = 2 * 241;
    const { charge, fault, rows, columns } = this.arrays;
    const canvas = set(document.createElement("canvas"), { width: size, height: size });
    const image = new ImageData(size, size);
    const cell = (x, y) =>
      this.index(SIDE * (1 - (y + 0.5) / size)) * this.count +
      this.index((SIDE * (x + 0.5)) / size);
    const hasFewCells = rows.every((count, at) => count * columns[at] <= 32);
    const differ = (a, b) => rows[a] !== rows[b] || columns[a] !== columns[b];
    for (let y = 0; y < size; y++) {
      for (let x = 0; x < size; x++) {
        const at = cell(x, y);
        const share = charge[at] / this.most;
        let colour = [240 - 160 * share, 246 - 90 * share, 253 - 45 * share];
        const tone = this.tones[fault[at]];
        const isHatch = (fault[at] % 2 ? x + y : x - y + size) % 8 < 2;
        if (tone === "bad") colour = isHatch ? [213, 94, 0] : [240, 180, 138];
        if (tone === "info") colour = isHatch ? [150, 150, 150] : [225, 225, 225];
        const isEdge = differ(at, cell(x + 1, y)) || differ(at, cell(x, y + 1));
        if (hasFewCells && isEdge) colour = [255, 255, 255];
        image.data.set([...colour, 255], 4 * (y * size + x));
      }
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas.toDataURL();
  }
}

function drawAxes(group, plane) {
  group.replaceChildren();
  const factor = plane.sides.at(-1) > 2 ** 15 ? 4 : 2;
  const centred = { style: LABEL, "text-anchor": "middle" };
  for (let side = plane.sides[0]; side <= plane.sides.at(-1); side *= factor) {
    const at = plane.place(side);
    add(group, "text", { ...centred, x: at, y: SIDE + 15 }, side);
    add(group, "text", { style: LABEL, "text-anchor": "end", x: -5, y: SIDE - at + 4 }, side);
  }
  add(group, "text", { ...centred, x: SIDE / 2, y: SIDE + 34 }, "width (px, log scale)");
  const upright = { transform: "rotate(-90)", x: -SIDE / 2, y: -41 };
  add(group, "text", { ...centred, ...upright }, "height (px, log scale)");
  for (const { width, height } of plane.common) {
    const place = { cx: plane.place(width), cy: SIDE - plane.place(height) };
    add(group, "circle", { ...place, r: 3, fill: "#222", stroke: "white" });
  }
}

function drawGrid(parts, { width, height, rows, columns, across, down }) {
  const scale = Math.min(396 / (width * across), 296 / (height * down));
  const [right, bottom] = [width * across * scale, height * down * scale];
  const [x, y] = [(400 - right) / 2, 2];
  set(parts.padding, { x, y, width: right, height: bottom });
  for (const part of [parts.blank, parts.photo]) {
    set(part, { x, y, width: width * scale, height: height * scale });
  }
  let d = "";
  if (rows && columns) {
    for (let n = 0; n <= columns; n++) d += `M${x + (right * n) / columns} ${y}v${bottom}`;
    for (let n = 0; n <= rows; n++) d += `M${x} ${y + (bottom * n) / rows}h${right}`;
  }
  const line = Math.min(1, right / (columns || 1) / 20);
  set(parts.halo, { d, "stroke-width": 3 * line });
  set(parts.grid, { d, "stroke-width": line });
}

function drawNumbers(parts, plane, point) {
  const { width, height, rows, columns, charge, verdict } = point;
  parts.verdict.textContent = `${width}×${height}: ${verdict.text}`;
  parts.verdict.style.borderColor = COLOURS[verdict.tone];
  const budget = plane.budget
    ? `a budget of ${plane.profiled ? "" : "at least "}${plane.budget}`
    : "no budget (the V0 engine)";
  const near = plane.common.find(
    (size) => Math.hypot(Math.log(size.width / width), Math.log(size.height / height)) < 0.05,
  );
  parts.numbers.textContent =
    `${rows} × ${columns} ${plane.unit}s, charged ${charge} tokens against ${budget}.` +
    (near ? ` Dot: ${near.name}, ${near.width}×${near.height}.` : "");
  const full = 1.05 * Math.max(plane.most, plane.budget, charge);
  set(parts.charge, { width: (400 * charge) / full, fill: COLOURS[verdict.tone] });
  set(parts.budget, { x: plane.budget ? (400 * plane.budget) / full : -9 });
}

function render({ model, el }) {
  el.innerHTML = PAGE;
  el.classList.add("mmlab-drag");
  const parts = {};
  for (const node of el.querySelectorAll("[data-part]")) parts[node.dataset.part] = node;
  let plane;
  let chosen;
  let pointed = null;
  let isDragging = false;

  function draw() {
    if (!plane || !chosen) return;
    const point = pointed ?? chosen;
    const [x, y] = [plane.place(point.width), SIDE - plane.place(point.height)];
    set(parts.cross, { d: pointed ? `M${x} 0v${SIDE}M0 ${y}h${SIDE}` : "" });
    const marked = isDragging ? point : chosen;
    set(parts.chosen, { cx: plane.place(marked.width), cy: SIDE - plane.place(marked.height) });
    drawNumbers(parts, plane, point);
    drawGrid(parts, point);
  }

  function onPlane() {
    if (!model.get("plane").sides) return;
    plane = new Plane(model.get("plane"));
    set(parts.plane, { href: plane.picture() });
    drawAxes(parts.axes, plane);
    pointed = null;
    draw();
  }

  function onChosen() {
    chosen = model.get("chosen").width ? model.get("chosen") : null;
    parts.caveat.textContent = chosen?.caveat ? `Your request: ${chosen.caveat}` : "";
    parts.help.textContent =
      "Point at the map to try a size. Click, or drag the yellow dot, to use it. Darker blue " +
      "costs more, hatched sizes fail, and grey beside the image is padding." +
      (chosen?.others ? " On the map, the request's other images count as text." : "");
    draw();
  }

  function onPhoto() {
    URL.revokeObjectURL(parts.photo.getAttribute("href"));
    const bytes = model.get("photo");
    parts.photo.style.display = bytes?.byteLength ? "" : "none";
    if (bytes?.byteLength) set(parts.photo, { href: URL.createObjectURL(new Blob([bytes])) });
  }

  function point(event) {
    const inMap = parts.map.getScreenCTM().inverse();
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(inMap);
    pointed = plane.at(x, y);
    pointed.verdict = model.get("chosen").verdicts[pointed.fault];
    draw();
  }

  function leave() {
    [pointed, isDragging] = [null, false];
    draw();
  }

  parts.plane.onpointermove = point;
  parts.plane.onpointerleave = parts.plane.onpointercancel = leave;
  parts.plane.onpointerdown = (event) => {
    if (event.button) return;
    event.preventDefault();
    parts.plane.setPointerCapture(event.pointerId);
    isDragging = true;
    point(event);
  };
  parts.plane.onpointerup = (event) => {
    if (!isDragging) return;
    point(event);
    [chosen, isDragging] = [pointed, false];
    model.send({ width: chosen.width, height: chosen.height });
  };

  model.on("change:plane", onPlane);
  model.on("change:chosen", onChosen);
  model.on("change:photo", onPhoto);
  onPlane();
  onChosen();
  onPhoto();
}

export default { render };
