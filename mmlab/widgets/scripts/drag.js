// The budget map under the pointer. Every number comes from the kernel's arrays.

const COLOURS = { good: "#009E73", bad: "#D55E00", warn: "#E69F00", info: "#56B4E9" };
const LABEL = "font-size:11px;fill:currentColor";
const NAME = "font-size:10px;fill:#222;stroke:white;stroke-width:3px;paint-order:stroke";
const SNAP_PIXELS = 6; // this near to a named size, the pointer is on it

// Places on the map are fractions of its sides, so that it fills whatever room it gets.
const PAGE = `
<div style="display:flex;gap:14px;height:100%;font-size:13px">
  <div style="flex:3 1 0;position:relative;margin:6px 14px 34px 50px">
    <canvas data-part="plane" role="img" aria-label="Verdict by width and height"
            style="position:absolute;width:100%;height:100%;cursor:crosshair;touch-action:none"></canvas>
    <svg style="position:absolute;width:100%;height:100%;overflow:visible;pointer-events:none;user-select:none">
      <g data-part="axes"></g>
      <g stroke="#222" stroke-dasharray="3 3">
        <line data-part="upright" y2="100%"/><line data-part="level" x2="100%"/>
      </g>
      <circle data-part="chosen" r="7" fill="#F0E442" stroke="#222" stroke-width="2"/>
    </svg>
  </div>
  <div style="flex:2 1 0;min-width:0;display:flex;flex-direction:column">
    <div data-part="verdict" role="status" style="flex:none;font-weight:bold;padding:3px 8px;
         border-left:5px solid;background:rgba(128,128,128,.12);white-space:nowrap;overflow:hidden"></div>
    <div data-part="numbers" style="flex:none;margin:3px 0;min-height:2.7em;line-height:1.35"></div>
    <svg viewBox="0 0 400 14" style="flex:none;width:100%">
      <rect width="400" y="3" height="8" fill="rgba(128,128,128,.25)"/>
      <rect data-part="charge" y="3" height="8"/>
      <rect data-part="budget" width="2" height="14" fill="currentColor"/>
    </svg>
    <svg viewBox="0 0 400 300" style="flex:1 1 0;min-height:0;width:100%;margin-top:4px" role="img"
         aria-label="The grid on the image">
      <rect data-part="padding" fill="rgba(128,128,128,.3)"/>
      <rect data-part="blank" fill="#B0C4D6"/>
      <image data-part="photo" preserveAspectRatio="none"/>
      <path data-part="halo" stroke="white" fill="none"/>
      <path data-part="grid" stroke="#222" fill="none"/>
    </svg>
    <div data-part="help" style="flex:none;font-size:11px;opacity:.8"></div>
  </div>
</div>`;

const percent = (share) => `${100 * share}%`;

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
  constructor(sent, costs) {
    Object.assign(this, sent);
    this.arrays = Object.fromEntries(Object.entries(costs).map(([k, v]) => [k, floats(v)]));
    const { buffer, byteOffset, byteLength } = sent.faults;
    this.arrays.fault = new Uint8Array(buffer, byteOffset, byteLength);
    this.count = sent.sides.length;
    this.most = this.arrays.charge.reduce((a, b) => Math.max(a, b), 1);
    this.common = sent.common.filter((size) => Math.max(size.width, size.height) <= sent.sides.at(-1));
  }

  // Returns how far along an axis a side of this many pixels is.
  place(side) {
    const [low, high] = [this.sides[0], this.sides.at(-1)];
    const share = Math.log(Math.max(side, low) / low) / Math.log(high / low);
    return (0.5 + share * (this.count - 1)) / this.count;
  }

  index(share) {
    return Math.min(this.count - 1, Math.max(0, Math.floor(share * this.count)));
  }

  // Returns the size at these pixels of the map, which is a named one if its dot is there.
  at(x, y, { width, height }) {
    const distance = (size) =>
      Math.hypot(this.place(size.width) * width - x, (1 - this.place(size.height)) * height - y);
    const nearest = this.common.toSorted((a, b) => distance(a) - distance(b))[0];
    if (nearest && distance(nearest) <= SNAP_PIXELS) return { ...nearest };
    const [column, row] = [this.index(x / width), this.index(1 - y / height)];
    const point = { width: this.sides[column], height: this.sides[row] };
    for (const name in this.arrays) point[name] = this.arrays[name][row * this.count + column];
    return point;
  }

  // Draws the cost in blue, hatches where it fails, and a white line where the grid changes.
  paint(canvas) {
    const { count, most, tones } = this;
    const { charge, fault, rows, columns } = this.arrays;
    const image = new ImageData(2 * count, count);
    const pixels = new Uint32Array(image.data.buffer);
    const rgb = (red, green, blue) => (255 << 24) | (blue << 16) | (green << 8) | red;
    const hatches = {
      bad: [rgb(213, 94, 0), rgb(240, 180, 138)],
      info: [rgb(150, 150, 150), rgb(225, 225, 225)],
    };
    const hasFewCells = rows.every((number, at) => number * columns[at] <= 32);
    const differ = (a, b) => b in rows && (rows[a] !== rows[b] || columns[a] !== columns[b]);
    for (let y = 0; y < count; y++) {
      for (let x = 0; x < 2 * count; x++) {
        const at = (count - 1 - y) * count + (x >> 1);
        const share = charge[at] / most;
        let colour = rgb(240 - 160 * share, 246 - 90 * share, 253 - 45 * share);
        const hatch = hatches[tones[fault[at]]];
        if (hatch) colour = hatch[(fault[at] % 2 ? x + y : x - y + count) % 7 < 2 ? 0 : 1];
        const isEdge = (x % 2 && x < 2 * count - 1 && differ(at, at + 1)) || differ(at, at - count);
        pixels[2 * count * y + x] = hasFewCells && isEdge ? rgb(255, 255, 255) : colour;
      }
    }
    set(canvas, { width: image.width, height: image.height }).getContext("2d").putImageData(image, 0, 0);
  }
}

// Names each dot on the first side where the name covers no other. One without room has no name.
function drawNames(group, plane, { width, height }) {
  const dots = plane.common.map((size) => ({
    size,
    x: plane.place(size.width) * width,
    y: (1 - plane.place(size.height)) * height,
  }));
  const taken = dots.map(({ x, y }) => [x - 3, y - 3, x + 3, y + 3]);
  const overlap = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];
  for (const { size, x, y } of dots) {
    add(group, "circle", { cx: x, cy: y, r: 3, fill: "#222", stroke: "white", "data-name": size.name });
    const length = 5.6 * size.name.length;
    const corners = [
      [x + 5, y - 5], [x - 5 - length, y - 5],
      [x - length / 2, y - 15], [x - length / 2, y + 5],
      [x + 3, y + 3], [x - 3 - length, y - 13], [x + 3, y - 13], [x - 3 - length, y + 3],
    ];
    const box = corners
      .map(([left, top]) => [left, top, left + length, top + 10])
      .find((box) => box[0] >= 0 && box[2] <= width + 12 && !taken.some((old) => overlap(box, old)));
    if (!box) continue;
    taken.push(box);
    add(group, "text", { style: NAME, x: box[0], y: box[3] - 1 }, size.name);
  }
}

function drawAxes(group, plane, box) {
  group.replaceChildren();
  const factor = plane.sides.at(-1) > 2 ** 15 ? 4 : 2;
  const centred = { style: LABEL, "text-anchor": "middle" };
  for (let side = plane.sides[0]; side <= plane.sides.at(-1); side *= factor) {
    const at = plane.place(side);
    add(group, "text", { ...centred, x: percent(at), y: "100%", dy: 14 }, side);
    add(group, "text", { style: LABEL, "text-anchor": "end", x: -5, y: percent(1 - at), dy: 4 }, side);
  }
  add(group, "text", { ...centred, x: "50%", y: "100%", dy: 29 }, "width (px, log scale)");
  const upright = { transform: "rotate(-90)", x: -box.height / 2, y: -39 };
  add(group, "text", { ...centred, ...upright }, "height (px, log scale)");
  drawNames(group, plane, box);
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
  parts.numbers.textContent =
    `${rows} × ${columns} ${plane.unit}s, charged ${charge} tokens against ${budget}.` +
    (point.name ? ` This is the dot “${point.name}”.` : "");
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
    const placeOf = (size) => [percent(plane.place(size.width)), percent(1 - plane.place(size.height))];
    const [x, y] = placeOf(point);
    const visibility = pointed ? "visible" : "hidden";
    set(parts.upright, { x1: x, x2: x, visibility });
    set(parts.level, { y1: y, y2: y, visibility });
    const [cx, cy] = placeOf(isDragging ? point : chosen);
    set(parts.chosen, { cx, cy });
    drawNumbers(parts, plane, point);
    drawGrid(parts, point);
  }

  function onResize() {
    if (plane) drawAxes(parts.axes, plane, parts.plane.getBoundingClientRect());
  }

  function onPlane() {
    if (!model.get("plane").sides) return;
    plane = new Plane(model.get("plane"), model.get("costs"));
    plane.paint(parts.plane);
    onResize();
    pointed = null;
    draw();
  }

  function onChosen() {
    chosen = model.get("chosen").width ? model.get("chosen") : null;
    parts.help.textContent =
      "Grey is padding." + (chosen?.others ? " On the map, the other images count as text." : "");
    draw();
  }

  function onPhoto() {
    URL.revokeObjectURL(parts.photo.getAttribute("href"));
    const bytes = model.get("photo");
    parts.photo.style.display = bytes?.byteLength ? "" : "none";
    if (bytes?.byteLength) set(parts.photo, { href: URL.createObjectURL(new Blob([bytes])) });
  }

  function point(event) {
    const box = parts.plane.getBoundingClientRect();
    pointed = plane.at(event.clientX - box.left, event.clientY - box.top, box);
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
  model.on("change:costs", onPlane);
  model.on("change:chosen", onChosen);
  model.on("change:photo", onPhoto);
  onPlane();
  onChosen();
  onPhoto();
  const observer = new ResizeObserver(onResize);
  observer.observe(parts.plane);
  return () => observer.disconnect();
}

export default { render };
