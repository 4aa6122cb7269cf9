// Shows each poster from Larder's gateway, and keeps a copy in IndexedDB for when that is unreachable.
// The gateway's Cache-Control lets the browser answer fetch() itself, so a second visit downloads nothing.

const GATEWAY_TIMEOUT_MS = 15000;
const STORE = "posters";

function finished(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function openCopies() {
  const request = indexedDB.open("matinee");
  request.onupgradeneeded = () => request.result.createObjectStore(STORE);
  return finished(request);
}

const database = openCopies();

// Storage may be full or forbidden. The page then works without its copies.
async function withCopies(mode, action) {
  try {
    return await finished(action((await database).transaction(STORE, mode).objectStore(STORE)));
  } catch {
    return undefined;
  }
}

function display(image, blob) {
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(blob);
}

// Returns where the poster came from. The copy goes up first, so a slow gateway delays nothing.
async function show(image) {
  const url = image.dataset.url;
  const key = new URL(url).pathname;
  const copy = await withCopies("readonly", (copies) => copies.get(key));
  if (copy) display(image, copy);
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(GATEWAY_TIMEOUT_MS) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    const poster = await response.blob();
    display(image, poster);
    await withCopies("readwrite", (copies) => copies.put(poster, key));
    return "up to date";
  } catch {
    return copy ? "from the offline copy" : "unavailable";
  }
}

const images = [...document.querySelectorAll("img[data-url]")];
const counts = new Map();
for (const source of await Promise.all(images.map(show))) counts.set(source, (counts.get(source) ?? 0) + 1);
if (counts.size) {
  const summary = [...counts].map(([source, count]) => `${count} ${source}`).join(", ");
  document.querySelector("#sources").textContent = `Posters: ${summary}.`;
}

// Keep only this page's posters, so that the copies do not pile up week after week.
const shown = new Set(images.map((image) => new URL(image.dataset.url).pathname));
for (const key of (await withCopies("readonly", (copies) => copies.getAllKeys())) ?? []) {
  if (!shown.has(key)) await withCopies("readwrite", (copies) => copies.delete(key));
}
