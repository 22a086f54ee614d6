// Typed rows of a time series.

const NUMBER_OR_GAP = /^([-+]?[\d.,]+(e[-+]?\d+)?|nan?|)$/i;

/**
 * Returns typed text as a table that the server can read. Bare rows of numbers get `columns` as
 * their header, and one line of numbers may be the whole of a single column.
 */
export function withHeader(text, columns) {
  const lines = text.split("\n").filter((line) => line.trim());
  const separator = ["\t", ";", ","].find((one) => lines[0]?.includes(one));
  let rows = lines.map((line) => (separator ? line.split(separator) : line.trim().split(/ +/)).map((cell) => cell.trim()));
  if (!rows[0]?.every((cell) => NUMBER_OR_GAP.test(cell))) return text;
  if (columns.length === 1 && rows.length === 1) rows = rows[0].map((cell) => [cell]);
  const odd = rows.find((row) => row.length !== columns.length);
  if (odd) {
    const wanted = `${columns.length} ${columns.length > 1 ? "values" : "value"} (${columns.join(", ")})`;
    throw new Error(`A row has ${wanted}, not ${odd.length}. For other columns, start with a header.`);
  }
  const header = columns.map((name) => `"${name.replaceAll('"', '""')}"`);
  return [header, ...rows].map((row) => row.join(";")).join("\n");
}
