// A form's values as a plain object, and back.
import { editorOf } from "./editor.js";

const OWN_FIELDS = "textarea, input[name]:not([type=hidden], [type=file]), input[name$=_exact]";

export function valuesOf(form) {
  const fields = [...form.querySelectorAll(OWN_FIELDS)];
  return Object.fromEntries(fields.map((one) => [one.name, one.type === "checkbox" ? one.checked : one.value]));
}

export function fill(form, values) {
  for (const field of [...form.querySelectorAll(OWN_FIELDS)].filter(({ name }) => name in values)) {
    const value = values[field.name];
    field[field.type === "checkbox" ? "checked" : "value"] = value;
    if (field.type !== "textarea") continue;
    // A text box forgets its line ends, so the field after it keeps them.
    form.elements[`${field.name}_exact`].value = String(value).includes("\r") ? JSON.stringify(value) : "";
    editorOf(field).draw();
  }
}

// Null for a file that is not UTF-8 text. A BOM is dropped, as on the command line.
export async function textOf(file) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    return text.includes("\0") ? null : text;
  } catch {
    return null;
  }
}
