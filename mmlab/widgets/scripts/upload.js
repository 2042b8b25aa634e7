// Sends files to the kernel in pieces: Jupyter drops a message over 10 MiB, and the connection too.

const PIECE = 2 * 2 ** 20;

function render({ model, el }) {
  el.innerHTML = `
    <button class="jupyter-button widget-button" style="width:auto">Add photos or videos</button>
    <input type="file" multiple hidden> <span role="status"></span>`;
  const [button, input, status] = el.children;
  button.title = "Also takes a request or a log as a file. You can drop or paste files on the explorer.";

  const tell = (message, buffers) =>
    new Promise((received) => {
      model.on("msg:custom", function answer() {
        model.off("msg:custom", answer);
        received();
      });
      model.send(message, undefined, buffers);
    });

  async function send(files) {
    try {
      for (const file of files) {
        await tell({ begin: file.name, size: file.size, first: file === files[0] });
        if (file.size > model.get("max_bytes")) break; // the kernel says why
        for (let at = 0; at < file.size; at += PIECE) {
          status.textContent = `Sending ${file.name}: ${Math.floor((100 * at) / file.size)}%`;
          await tell({}, [await file.slice(at, at + PIECE).arrayBuffer()]);
        }
      }
      status.textContent = "Reading…";
      await tell({ end: true });
    } catch (error) {
      await tell({ end: true, error: error.message });
    }
    status.textContent = "";
  }

  let queue = Promise.resolve();
  function enqueue(files) {
    if (!files.length) return;
    status.textContent = "Waiting for the kernel…";
    queue = queue.then(() => send(files));
  }

  button.onclick = () => input.click();
  input.onchange = () => {
    enqueue([...input.files]);
    input.value = ""; // so that the same file can be chosen again
  };

  const stop = new AbortController();
  function intercept(type, handle) {
    const listener = (event) => {
      if (!el.closest(".mmlab-explorer")?.contains(event.target) || !handle(event)) return;
      event.preventDefault();
      event.stopPropagation();
    };
    document.addEventListener(type, listener, { capture: true, signal: stop.signal });
  }
  function takeFiles(transfer) {
    enqueue([...transfer.files]);
    return transfer.files.length > 0;
  }
  intercept("dragover", (event) => event.dataTransfer.types.includes("Files"));
  intercept("drop", (event) => takeFiles(event.dataTransfer));
  intercept(
    "paste",
    ({ clipboardData }) => !clipboardData.getData("text") && takeFiles(clipboardData),
  );
  intercept("change", ({ target }) => {
    if (!target.closest(".mmlab-paste") || target.value.length < PIECE) return false;
    enqueue([new File([target.value], "pasted text")]); // a request with a photo inline
    target.value = "";
    return true;
  });
  return () => stop.abort();
}

export default { render };
