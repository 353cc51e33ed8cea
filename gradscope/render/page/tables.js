// Sorts and filters tables. A cell with `data-value` sorts by that number, and empty cells always come last.

function sortRows(table, header) {
  const ascending = header.ariaSort ? header.ariaSort !== "ascending" : !header.classList.contains("numeric");
  const keyOf = (row) => {
    const cell = row.cells[header.cellIndex];
    return cell.dataset.value ? Number(cell.dataset.value) : cell.textContent.trim();
  };
  const compare = (a, b) => {
    if (a === "" || b === "") return (a === "") - (b === "");
    const areNumbers = typeof a === "number" && typeof b === "number";
    const order = areNumbers ? (a > b) - (a < b) : String(a).localeCompare(String(b), "en", { numeric: true });
    return ascending ? order : -order;
  };
  const body = table.tBodies[0];
  body.append(...[...body.rows].sort((a, b) => compare(keyOf(a), keyOf(b))));
  for (const other of all("thead th", table)) other.ariaSort = null;
  header.ariaSort = ascending ? "ascending" : "descending";
}

for (const table of all("table.sortable")) {
  for (const header of all("thead th", table)) {
    header.append(element("button", { onclick: () => sortRows(table, header) }, ...header.childNodes));
  }
}

for (const input of all("input.filter")) {
  const section = input.closest("section");
  input.oninput = () => {
    const words = input.value.toLowerCase().split(/\s+/);
    const rows = all("tbody tr", section);
    for (const row of rows) row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
    const shown = rows.filter((row) => !row.hidden).length;
    section.querySelector(".count").textContent = shown < rows.length ? `${shown} of ${rows.length}` : rows.length;
  };
}
