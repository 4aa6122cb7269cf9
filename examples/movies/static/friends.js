// Asks for the page again every second, and shows its row if that has changed.

const EVERY_MS = 1000;
const row = document.querySelector("#viewings");

while (true) {
  await new Promise((resolve) => setTimeout(resolve, EVERY_MS));
  // While the site is out of reach, the row stays as it is.
  const html = await fetch(location.href).then((response) => response.text()).catch(() => "");
  const latest = new DOMParser().parseFromString(html, "text/html").querySelector("#viewings");
  if (latest && latest.innerHTML !== row.innerHTML) row.replaceChildren(...latest.childNodes);
}
