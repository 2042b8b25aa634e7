// Tokens beside pixels. A run of embeddings is a mosaic, in which each cell is one token.

const LIGHT = "#F0E442";
const GREY = "1px solid rgba(128,128,128,.5)";
const CHIPS = {
  text: `border:${GREY}`,
  special: `border:${GREY};background:rgba(128,128,128,.2)`,
  bookkeeping: "border:1px dashed #0072B2;background:rgba(86,180,233,.16)",
  fault: "border:2px solid #D55E00;background:rgba(213,94,0,.2);font-weight:bold",
  differs: "border:2px dashed #E69F00;background:rgba(230,159,0,.25);font-weight:bold",
  aside: "font-style:italic",
};
const REMARKS = {
  fault: "vLLM loses the image here",
  differs: "the model's own processor has another token here",
};
const MARKS = { fault: "✕ ", differs: "≠ " };
const TEXT_HEIGHT = 56; // of the headings and the read-out together

function add(parent, tag, style, text = "") {
  const node = Object.assign(document.createElement(tag), { textContent: text });
  node.style.cssText = style;
  return parent.appendChild(node);
}

// Adds a mark over its parent, placed in fractions of the parent's size.
function mark(parent, [left, top, right, bottom], style) {
  const place = `left:${100 * left}%;top:${100 * top}%`;
  const size = `width:${100 * (right - left)}%;height:${100 * (bottom - top)}%`;
  const plain = "position:absolute;pointer-events:none;box-sizing:border-box";
  return add(parent, "div", `${plain};${place};${size};${style}`);
}

function shareAt(event) {
  const box = event.currentTarget.getBoundingClientRect();
  const within = (share) => Math.min(0.99999, Math.max(0, share));
  return [
    within((event.clientX - box.left) / box.width),
    within((event.clientY - box.top) / box.height),
  ];
}

class Scene {
  constructor(root, sent, bitmap) {
    Object.assign(this, sent, { bitmap, runs: [], marks: [] });
    const { buffer, byteOffset, byteLength } = sent.boxes;
    this.boxes = new Float32Array(buffer.slice(byteOffset, byteOffset + byteLength));
    this.right = Math.max(this.width, ...this.regions.map((item) => item.left + item.width));
    this.bottom = Math.max(this.height, ...this.regions.map((item) => item.top + item.height));
    this.room = { width: root.clientWidth, height: root.clientHeight - TEXT_HEIGHT };
    const both = add(root, "div", "display:flex;gap:14px;align-items:flex-start");
    this.addPhoto(add(both, "div", "flex:2 1 0;min-width:0"));
    const tokens = add(both, "div", "flex:3 1 0;min-width:0");
    add(tokens, "b", "padding-left:4px", "The prompt: each cell is one token");
    const flow = "display:flex;flex-wrap:wrap;align-items:center;gap:2px;padding:4px";
    const limits = `max-height:${this.room.height}px;box-sizing:border-box;overflow:auto`;
    this.strip = add(tokens, "div", `${flow};${limits};position:relative`);
    const bottom = "position:absolute;bottom:0;width:100%;height:32px;line-height:16px";
    this.readout = add(root, "div", `${bottom};white-space:pre;overflow:hidden`);
    this.readout.setAttribute("role", "status");
    this.addTokens();
    both.onpointerleave = () => this.light([]);
  }

  box(index) {
    return this.boxes.subarray(4 * index, 4 * index + 4);
  }

  onPhoto([left, top, right, bottom]) {
    return [left / this.right, top / this.bottom, right / this.right, bottom / this.bottom];
  }

  // Adds a canvas with the pixels inside a box. Anything outside the image is grey padding.
  crop(parent, [left, top, right, bottom], width, height) {
    const canvas = add(parent, "canvas", "display:block;width:100%;background:#888");
    Object.assign(canvas, { width: Math.max(1, width), height: Math.max(1, height) });
    const [x, y] = [width / (right - left), height / (bottom - top)];
    const pen = canvas.getContext("2d");
    pen.drawImage(this.bitmap, -left * x, -top * y, this.width * x, this.height * y);
    return pen;
  }

  addPhoto(parent) {
    add(
      parent,
      "b",
      "display:block;margin-bottom:4px;white-space:nowrap",
      `The image: ${this.width}×${this.height} pixels`,
    );
    const scale = 900 / Math.max(this.right, this.bottom);
    const widest = Math.max(12, (this.room.height * this.right) / this.bottom);
    this.photo = add(parent, "div", `position:relative;max-width:${widest}px;cursor:crosshair`);
    this.photo.dataset.part = "photo";
    this.crop(this.photo, [0, 0, this.right, this.bottom], this.right * scale, this.bottom * scale);
    for (const { kind, left, top, width, height } of this.regions) {
      if (kind !== "tile" && kind !== "crop") continue;
      mark(
        this.photo,
        this.onPhoto([left, top, left + width, top + height]),
        "border:1px solid white",
      );
    }
    this.photo.onpointermove = (event) => {
      const [across, down] = shareAt(event);
      const [x, y] = [across * this.right, down * this.bottom];
      const covering = [];
      for (let at = 0; at < this.boxes.length; at += 4) {
        const [left, top, right, bottom] = this.box(at / 4);
        if (left <= x && x < right && top <= y && y < bottom) covering.push(at / 4);
      }
      this.light(covering);
      this.scrollTo(covering[0]);
    };
  }

  // Returns the largest cell size at which a row of tiles, or two crops, fit side by side.
  cellSize() {
    const tiles = this.regions.filter((item) => item.kind === "tile" && item.top === 0).length;
    const abreast = Math.min(5, Math.max(tiles, Math.min(2, this.regions.length)));
    const [{ rows, columns }] = this.regions;
    const lines = Math.min(3, Math.ceil(this.regions.length / abreast));
    const height = (this.room.height - 75) / lines;
    const fitting = Math.min(((0.6 * this.room.width - 40) / abreast - 18) / columns, height / rows);
    return Math.max(2, Math.min(20, Math.floor(fitting)));
  }

  addTokens() {
    const runs = this.pieces.filter((piece) => piece.count);
    const cell = this.cellSize();
    let previous = null;
    for (const piece of this.pieces) {
      if (piece.count) {
        // Start a new line with each row of tiles, so that the tokens keep the image's layout.
        const startsLine = !previous || this.box(piece.first)[0] <= this.box(previous.first)[0];
        if (startsLine) add(this.strip, "div", "flex-basis:100%");
        this.addMosaic(piece, cell);
        if (piece === runs.at(-1)) add(this.strip, "div", "flex-basis:100%");
        previous = piece;
      } else {
        this.addChip(
          piece,
          previous !== runs.at(-1) && previous ? this.runs.at(-1).rows * cell : 0,
        );
      }
    }
  }

  // `beside` is the height of the mosaic that it follows, inside the image's tokens.
  addChip(piece, beside) {
    const font = "font:11px/1.3 monospace;white-space:pre;padding:1px 3px;border-radius:3px";
    const text = (MARKS[piece.kind] ?? "") + piece.text;
    const chip = add(this.strip, "span", `${font};${CHIPS[piece.kind]}`, text);
    if (beside && piece.kind !== "text" && beside >= 40) {
      chip.style.cssText += `;writing-mode:vertical-rl;font-size:9px;padding:0;height:${beside - 2}px`;
      chip.style.cssText += ";overflow:hidden;text-overflow:ellipsis;text-align:center";
      chip.textContent = piece.text.replace(/^<\|?|\|?>$/g, "");
    } else if (beside && beside < 12) {
      chip.style.cssText += `;font-size:0;padding:0;width:8px;height:${beside}px;box-sizing:border-box`;
    }
    if (piece.kind === "aside") return;
    chip.onpointerenter = () => {
      this.light([]);
      const remark = REMARKS[piece.kind] ?? "it carries no pixels";
      this.readout.textContent = `${this.name(piece, 0)}: ${remark}.`;
    };
  }

  addMosaic(piece, cell) {
    const columns = Math.min(piece.count, this.regions[piece.region].columns);
    const rows = Math.ceil(piece.count / columns);
    const node = add(
      this.strip,
      "div",
      `position:relative;flex:none;width:${columns * cell}px;cursor:crosshair`,
    );
    Object.assign(node.dataset, { part: "mosaic", position: piece.position, columns, rows });
    const [left, top] = this.box(piece.first);
    const [, , right, bottom] = this.box(piece.first + piece.count - 1);
    const step = 2 * cell; // twice as fine as the page, for sharp screens
    const pen = this.crop(node, [left, top, right, bottom], columns * step, rows * step);
    const gap = Math.ceil(step / 10);
    pen.fillStyle = "rgba(255,255,255,.8)";
    for (let n = 1; n < columns; n++) pen.fillRect(n * step, 0, gap, rows * step);
    for (let n = 1; n < rows; n++) pen.fillRect(0, n * step, columns * step, gap);
    node.onpointermove = (event) => {
      const [x, y] = shareAt(event);
      this.light([piece.first + Math.floor(y * rows) * columns + Math.floor(x * columns)]);
    };
    this.runs.push({ ...piece, node, columns, rows });
  }

  runOf(index) {
    return this.runs.find((run) => run.first <= index && index < run.first + run.count);
  }

  name(piece, offset) {
    const id = piece.id < 0 ? "unsplit text" : `id ${piece.id}`;
    return `Position ${this.about}${piece.position + offset}, ${piece.text} (${id})`;
  }

  describe(index) {
    const run = this.runOf(index);
    const { name, first, columns } = this.regions[run.region];
    const [row, column] = [Math.floor((index - first) / columns), (index - first) % columns];
    const [left, top, right, bottom] = [...this.box(index)].map(Math.round);
    const [x, y] = [Math.min(right, this.width), Math.min(bottom, this.height)];
    const pixels = left < x && top < y ? `x ${left}–${x}, y ${top}–${y}` : "only padding";
    return `${this.name(run, index - run.first)}: ${name}, row ${row + 1}, column ${column + 1}; ${pixels}`;
  }

  light(indices) {
    for (const old of this.marks.splice(0)) old.remove();
    const style = `outline:2px solid ${LIGHT};box-shadow:0 0 0 4px #222;z-index:1`;
    for (const index of indices) {
      const { node, first, columns, rows } = this.runOf(index);
      const [row, column] = [Math.floor((index - first) / columns), (index - first) % columns];
      const cell = [column / columns, row / rows, (column + 1) / columns, (row + 1) / rows];
      this.marks.push(
        mark(node, cell, style),
        mark(this.photo, this.onPhoto(this.box(index)), style),
      );
    }
    for (const node of this.marks) node.dataset.part = "lit";
    this.readout.textContent = indices.map((index) => this.describe(index)).join("\n");
  }

  scrollTo(index) {
    if (index === undefined) return;
    const [lit, strip] = [this.marks[0], this.strip].map((node) => node.getBoundingClientRect());
    if (lit.top < strip.top || lit.bottom > strip.bottom) {
      this.strip.scrollTop += lit.top - strip.top - strip.height / 2;
    }
  }
}

function render({ model, el }) {
  el.classList.add("mmlab-pointing");
  el.style.cssText = "font-size:12px;position:relative;overflow:hidden";
  let decoded = {};
  async function draw() {
    const [sent, photo] = [model.get("scene"), model.get("photo")];
    if (!sent.boxes || !el.clientHeight) return;
    if (decoded.photo !== photo) decoded = { photo, bitmap: createImageBitmap(new Blob([photo])) };
    const bitmap = await decoded.bitmap;
    if (sent !== model.get("scene") || photo !== model.get("photo")) return; // a newer one came
    el.replaceChildren();
    new Scene(el, sent, bitmap);
  }
  model.on("change:scene", draw);
  model.on("change:photo", draw);
  const observer = new ResizeObserver(draw);
  observer.observe(el);
  return () => observer.disconnect();
}

export default { render };
