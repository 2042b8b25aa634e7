// An answer's tokens beside its images. Pointing is done here; only a branch asks the kernel.

const [BLUE, ORANGE, RED] = ["#3D9BD9", "#E69F00", "#D55E00"];
const LINE = "1px solid rgba(128,128,128,.45)";
const HEAT_CELLS = 200; // along an image's longer side

function add(parent, tag, style = "", text = "") {
  const node = Object.assign(document.createElement(tag), { textContent: text });
  node.style.cssText = style;
  return parent.appendChild(node);
}

const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "→");
const percent = (share) =>
  share === null ? "" : share && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;

class Page {
  constructor(parent, { size, boxes, count }, bitmap, maxHeight) {
    Object.assign(this, { boxes, count });
    const widest = Math.max(40, (maxHeight * size[0]) / size[1]);
    const frame = add(parent, "div", `position:relative;max-width:${widest}px;margin-bottom:4px`);
    const photo = add(frame, "canvas", `display:block;width:100%;outline:${LINE}`);
    Object.assign(photo, { width: bitmap.width, height: bitmap.height });
    photo.getContext("2d").drawImage(bitmap, 0, 0);
    const cover = "position:absolute;inset:0;width:100%;height:100%;image-rendering:pixelated";
    this.overlay = add(frame, "canvas", cover);
    this.overlay.dataset.part = "light";
    this.scale = HEAT_CELLS / Math.max(...size);
    [this.overlay.width, this.overlay.height] = size.map((side) => Math.ceil(side * this.scale));
  }

  // Returns the attention per pixel, added up over the tiles and crops that hold the pixel.
  heat(weights) {
    const { width, height } = this.overlay;
    const heat = new Float32Array(width * height);
    this.boxes.forEach((box, index) => {
      const density = weights[index] / ((box[2] - box[0]) * (box[3] - box[1]));
      if (!density) return;
      const [left, top, right, bottom] = box.map((edge) => Math.round(edge * this.scale));
      for (let y = top; y < Math.min(height, Math.max(bottom, top + 1)); y++) {
        for (let x = left; x < Math.min(width, Math.max(right, left + 1)); x++) {
          heat[y * width + x] += density;
        }
      }
    });
    return heat;
  }

  // `brightness` is the weight of this image's best box, relative to the best of all images.
  light(weights, brightness) {
    const pen = this.overlay.getContext("2d");
    const pixels = pen.createImageData(this.overlay.width, this.overlay.height);
    if (weights && this.boxes.length) {
      const heat = this.heat(weights);
      const most = heat.reduce((a, b) => Math.max(a, b)) || 1;
      for (let at = 0; at < heat.length; at++) {
        const share = (brightness * heat[at]) / most;
        pixels.data[4 * at] = 255 * share;
        pixels.data[4 * at + 1] = 217 * share;
        pixels.data[4 * at + 3] = 115 - 25 * share;
      }
    }
    pen.putImageData(pixels, 0, 0);
  }
}

class Scene {
  constructor(root, sent, bitmaps, send) {
    Object.assign(this, sent, { send, chips: [[], []], cursors: [], pinned: null });
    const last = this.answers.length - 1;
    this.hasGain = this.answers.every(({ tokens }) => tokens.every((one) => one.gain !== null));
    const both = add(root, "div", "display:flex;gap:12px;height:100%");
    // The details go under one wide image, and otherwise into a column of their own.
    const isWide = bitmaps.length === 1 && bitmaps[0].width > 1.4 * bitmaps[0].height;
    const left = add(both, "div", `flex:${isWide ? 4 : 3} 1 0;min-width:0;overflow:auto;padding:1px`);
    const right = add(both, "div", "flex:4 1 0;min-width:0;display:flex;flex-direction:column");
    left.hidden = !bitmaps.length;
    const maxHeight = (root.clientHeight - (isWide ? 180 : 0)) / Math.min(3, bitmaps.length) - 8;
    this.images = bitmaps.map((bitmap, at) => new Page(left, this.pages[at], bitmap, maxHeight));
    this.details = add(isWide ? left : both, "div", "flex:3 1 0;min-width:200px;height:172px;overflow:auto;contain:strict");
    if (!isWide) this.details.style.height = "100%";
    this.details.dataset.part = "details";

    const meaning = this.hasGain ? "the more the image added to it" : "the less likely it was";
    add(right, "div", "opacity:.8", `The bluer a token, ${meaning}. Repeats are underlined.`);
    const text = add(right, "div", "flex:0 1 auto;overflow:auto;position:relative;margin:2px 0 6px");
    // A marker in a layer of its own, since restyling a token would repaint the whole text.
    const layer = "position:absolute;left:0;top:0;pointer-events:none;will-change:transform";
    this.marker = add(text, "div", `${layer};box-sizing:border-box`);
    this.addTokens(text, 0, 0, last ? this.fork : Infinity);
    const names = last ? ["The first answer", "The second answer"] : ["The answer"];
    if (last) {
      const columns = add(text, "div", `display:flex;gap:12px;margin-top:4px;border-top:${LINE}`);
      names.forEach((name, index) => {
        const column = add(columns, "div", "flex:1 1 0;min-width:0");
        column.dataset.part = "fork";
        add(column, "b", "", `${name}, from token ${this.fork}`);
        this.addTokens(column, index, this.fork, Infinity);
      });
    }
    names.forEach((name, index) => this.addStrip(right, index, name));
    const [from, to] = this.answers[last].repeats;
    const start = last ? this.fork : from < to ? from : 0;
    this.point(last, Math.min(start, this.answers[last].tokens.length - 1));
  }

  shade(token) {
    const value = this.hasGain ? token.gain / this.fullGain : 1 - token.probability;
    return Math.max(0, Math.min(1, value));
  }

  addTokens(parent, index, from, to) {
    const { tokens, loopStart, repeats } = this.answers[index];
    const font = "font:13px/1.7 monospace;white-space:pre-wrap;overflow-wrap:anywhere";
    const flow = add(parent, "div", `${font};will-change:transform`);
    for (let position = from; position < Math.min(to, tokens.length); position++) {
      if (position === loopStart) {
        const flag = `background:${RED};color:white;font:11px sans-serif;padding:1px 4px`;
        add(flow, "span", `${flag};white-space:nowrap`, "the loop starts ▸").dataset.part = "loop";
      }
      const token = tokens[position];
      const colour = `background:rgba(61,155,217,${0.7 * this.shade(token)})`;
      const chip = add(flow, "span", `${colour};cursor:pointer;border-right:${LINE}`);
      chip.textContent = visible(token.text) || "∙";
      if (repeats[0] <= position && position < repeats[1]) {
        chip.style.borderBottom = `2px solid ${RED}`;
      }
      if (token.text.includes("\n")) add(flow, "br");
      Object.assign(chip.dataset, { part: "token", answer: index, position });
      chip.onpointerenter = () => this.pinned || this.point(index, position);
      chip.onclick = () => this.pin(index, position);
      this.chips[index][position] = chip;
    }
  }

  addStrip(parent, index, name) {
    const { tokens, loopStart, repeats } = this.answers[index];
    const length = Math.max(...this.answers.map((answer) => answer.tokens.length));
    const hasAttention = tokens.length && tokens[0].attention !== null;
    const most = Math.max(...tokens.map((token) => token.attention)) || 1;
    let label = this.hasGain ? `image gain (bars, to ${this.fullGain} nats)` : "doubt (bars)";
    if (hasAttention) label += ` and attention on the image (line, to ${percent(most)})`;
    add(parent, "div", "font-size:11px;opacity:.8", `${name}, token by token: ${label}`);
    const frame = add(parent, "div", `position:relative;border:${LINE};margin-bottom:4px`);
    frame.dataset.part = "strip";
    const strip = add(frame, "canvas", "display:block;width:100%;height:32px;cursor:crosshair");
    const [width, height] = ([strip.width, strip.height] = [1200, 80]);
    const [pen, step] = [strip.getContext("2d"), width / length];
    const bar = (colour, from, across, share) => {
      pen.fillStyle = colour;
      pen.fillRect(from * step, height * (1 - share), across, height * share);
    };
    bar(`${RED}33`, repeats[0], (repeats[1] - repeats[0]) * step, 1);
    tokens.forEach((token, at) => bar(BLUE, at, Math.max(1, 0.85 * step), this.shade(token)));
    if (loopStart !== null) bar(RED, loopStart, 4, 1);
    if (hasAttention) {
      Object.assign(pen, { strokeStyle: ORANGE, lineWidth: 3 });
      tokens.forEach((one, at) => pen.lineTo((at + 0.5) * step, height * (1 - one.attention / most)));
      pen.stroke();
    }
    const cursor = "position:absolute;top:0;bottom:0;pointer-events:none;outline:1px solid";
    this.cursors[index] = add(frame, "div", `${cursor};width:${100 / length}%`);
    this.cursors[index].step = 100 / length;
    const positionAt = (event) => {
      const position = Math.floor((event.offsetX / strip.clientWidth) * length);
      return Math.max(0, Math.min(tokens.length - 1, position));
    };
    strip.onpointermove = (event) => this.pinned || this.point(index, positionAt(event));
    strip.onclick = (event) => this.pin(index, positionAt(event));
  }

  pin(index, position) {
    const key = `${index} ${position}`;
    this.pinned = this.pinned === key ? null : key;
    this.point(index, position);
  }

  markChip(chip) {
    const text = this.marker.parentNode;
    const [box, frame] = [chip.getClientRects()[0], text.getBoundingClientRect()];
    if (!box) return;
    const [x, y] = [box.left - frame.left, box.top - frame.top + text.scrollTop];
    Object.assign(this.marker.style, {
      transform: `translate(${x - 2}px, ${y - 2}px)`,
      width: `${box.width + 4}px`,
      height: `${box.height + 4}px`,
      border: `2px ${this.pinned ? "solid" : "dashed"} ${ORANGE}`,
      zIndex: 1,
    });
  }

  point(index, position) {
    const { tokens, weights } = this.answers[index];
    if (position < 0) return;
    this.markChip(this.chips[index][position] ?? this.chips[0][position]);
    this.cursors.forEach((cursor, at) => {
      cursor.hidden = at !== index;
      cursor.style.left = `${position * cursor.step}%`;
    });
    let offset = weights.byteOffset + (position * weights.byteLength) / tokens.length;
    for (const image of this.images) {
      const own = weights.byteLength ? new Uint8Array(weights.buffer, offset, image.count) : null;
      image.light(own, own && own.reduce((a, b) => Math.max(a, b), 0) / 255);
      offset += image.count;
    }
    this.describe(index, position, tokens[position]);
  }

  describe(index, position, token) {
    this.details.replaceChildren();
    add(this.details, "b", "white-space:pre", `Token ${position}: “${visible(token.text)}”`);
    const facts = [
      token.gain !== null && `the image adds ${token.gain.toFixed(2)} nats`,
      token.attention !== null && `${percent(token.attention)} of the attention is on it`,
      token.stop !== null && `the chance of stopping is ${percent(token.stop)}`,
    ];
    add(this.details, "div", "font-size:12px", facts.filter(Boolean).join("; "));
    const grid = "display:grid;grid-template-columns:1.2fr 1fr 1fr;gap:1px 6px;font-size:12px";
    const table = add(this.details, "div", `${grid};margin:3px 0`);
    const hasAfter = token.alternatives.some((other) => other.after !== null);
    for (const name of ["alternative", "the model's own", hasAfter ? "after the settings" : ""]) {
      add(table, "span", "opacity:.8", name);
    }
    token.alternatives.forEach((other, alternative) => {
      const look = `font:12px monospace;white-space:pre;overflow:hidden;text-align:left;color:inherit`;
      const choice = add(table, "button", `${look};background:none;border:${LINE};padding:0 4px`);
      choice.textContent = `${other.chosen ? "▸" : " "}“${visible(other.text)}”`;
      choice.dataset.part = "alternative";
      choice.disabled = !this.canBranch;
      choice.style.cursor = this.canBranch ? "pointer" : "";
      choice.onclick = () => this.send({ answer: index, position, alternative });
      for (const [share, colour] of [[other.before, BLUE], [other.after, ORANGE]]) {
        const fill = `linear-gradient(90deg,${colour}99 ${100 * share}%,transparent 0)`;
        add(table, "span", `background:${fill};padding-left:3px`, percent(share));
      }
    });
    const next = this.canBranch ? ", and then an alternative to go on from it" : "";
    const help = this.pinned ? "Click the token again to let go." : `Click a token to hold it${next}.`;
    add(this.details, "div", "font-size:12px;opacity:.8", help);
  }
}

function render({ model, el }) {
  el.classList.add("mmlab-answer");
  el.style.cssText = "font-size:12px;overflow:hidden";
  async function draw() {
    const sent = model.get("scene");
    if (!sent.pages || !el.clientHeight) return;
    const photos = sent.pages.map((page) => createImageBitmap(new Blob([page.photo])));
    const bitmaps = await Promise.all(photos);
    if (sent !== model.get("scene")) return; // a newer one came meanwhile
    el.replaceChildren();
    new Scene(el, sent, bitmaps, (message) => model.send(message));
  }
  model.on("change:scene", draw);
  const observer = new ResizeObserver(draw);
  observer.observe(el);
  return () => observer.disconnect();
}

export default { render };
