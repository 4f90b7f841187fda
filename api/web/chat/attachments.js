// Files that go with a question.
import { h, icon, iconButton } from "../core/dom.js";
import { bytes } from "../core/format.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_IMAGE_BYTES = 20 << 20;
const MAX_TEXT_BYTES = 4 << 20;

/** @type {WeakMap<Blob, string>} */
const addresses = new WeakMap();
const unused = new FinalizationRegistry(URL.revokeObjectURL);

/** Throws an error that tells the user why not. @type {(file: File, model?: Model) => Promise<Attachment>} */
export async function attachmentOf(file, model) {
  const { name, type, size } = file;
  const isImage = type.startsWith("image/") && type !== "image/svg+xml";
  const limit = isImage ? MAX_IMAGE_BYTES : MAX_TEXT_BYTES;
  const takesImages = model?.architecture.input_modalities.includes("image");
  if (isImage && !takesImages) throw new Error(`${name}: this model does not take images.`);
  if (isImage && !IMAGE_TYPES.includes(type)) throw new Error(`${name}: an image should be PNG, JPEG, WebP or GIF.`);
  if (size > limit) throw new Error(`${name} has ${bytes(size)}, and the limit is ${bytes(limit)}.`);
  if (!size) throw new Error(`${name} is empty.`);
  // A copy, since the file on disk may change or go.
  const content = await file.arrayBuffer();
  if (isImage) {
    const image = new Blob([content], { type });
    const decoded = await createImageBitmap(image).catch(() => null);
    if (!decoded) throw new Error(`${name} is damaged, or is not an image.`);
    decoded.close();
    return { name, image };
  }
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(content);
    if (!text.includes("\0") && !text.startsWith("%PDF-")) return { name, text: text.replace(/\r\n?/g, "\n") };
  } catch {
    // Said below.
  }
  throw new Error(`${name} is not text in UTF-8. Save it so, or paste its text.`);
}

/** @param {Blob} image */
function addressOf(image) {
  if (!addresses.has(image)) {
    addresses.set(image, URL.createObjectURL(image));
    unused.register(image, addresses.get(image) ?? "");
  }
  return addresses.get(image);
}

/** @type {(files: Attachment[], remove?: (file: Attachment) => void) => View} */
export function attachmentsView(files, remove) {
  const items = files.map((file) =>
    h(
      "li",
      { class: file.image ? "picture" : "file" },
      file.image ? h("img", { src: addressOf(file.image), alt: file.name }) : icon("file"),
      !file.image && h("span", {}, file.name),
      remove && iconButton("close", `Remove ${file.name}`, () => remove(file)),
    ),
  );
  return items.length > 0 && h("ul", { class: "attachments" }, ...items);
}
