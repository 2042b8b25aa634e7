// The explorer's link to its page. It tells the kernel that scripts load here, saves the files that
// the kernel sends, and marks the explorer when its kernel is gone or does not answer.

const PATIENCE_MS = 2000;

function download(name, buffers) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(buffers));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

// A reloaded JupyterLab ignores the kernel's updates of an output, so write it into the notebook.
function replaceSavedCopy(notebook, { id, data }) {
  for (const { outputs } of notebook?.cells ?? []) {
    for (let index = 0; index < outputs?.length; index++) {
      if (String(outputs.get(index).data["text/html"]).includes(`id="${id}"`)) {
        outputs.set(index, { output_type: "display_data", data, metadata: {} });
      }
    }
  }
}

function initialize({ model }) {
  const selector = `.${model.get("explorer_class")}`;
  const { kernel, context } = model.widget_manager ?? {}; // only JupyterLab has these
  function mark(name, isOn) {
    for (const root of document.querySelectorAll(selector)) root.classList.toggle(name, isOn);
  }

  kernel?.disposed?.connect(() => mark("mmlab-gone", true));
  kernel?.statusChanged?.connect((_, status) => {
    if (["restarting", "autorestarting", "dead"].includes(status)) mark("mmlab-gone", true);
  });

  let waiting = null;
  function ping({ target }) {
    if (waiting || !target.closest?.(selector)) return;
    waiting = setTimeout(() => mark("mmlab-silent", true), PATIENCE_MS);
    setTimeout(() => model.send({ ping: true })); // after the control's own message
  }
  const stop = new AbortController();
  for (const type of ["change", "click", "input"]) {
    document.addEventListener(type, ping, { capture: true, signal: stop.signal });
  }

  model.on("msg:custom", (message, buffers) => {
    if (message.download) download(message.download, buffers);
    if (message.copy) replaceSavedCopy(context?.model, message.copy);
    if (message.pong) {
      clearTimeout(waiting);
      waiting = null;
      mark("mmlab-silent", false);
    }
  });
  model.set("loads", model.get("loads") + 1);
  model.save_changes();
  return () => stop.abort();
}

export default { initialize, render() {} };
