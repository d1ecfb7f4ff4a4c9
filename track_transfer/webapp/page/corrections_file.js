// Reading and writing corrections.json. A key is a file's name, or `<name>#<digest>` if another file has that name.

function listFileEntries(file) {
  return [IMAGE_KIND, VIDEO_KIND].flatMap((kind) =>
    Object.entries(file[kind] ?? {}).map(([key, decision]) => {
      const suffix = `#${decision.digest}`;
      return [kind, key.endsWith(suffix) ? key.slice(0, -suffix.length) : key, decision];
    }),
  );
}

function downloadCorrections() {
  const sections = { [IMAGE_KIND]: new Map(), [VIDEO_KIND]: new Map() };
  for (const [kind, name, decision] of entries.values()) {
    sections[kind].set(sections[kind].has(name) ? `${name}#${decision.digest}` : name, decision);
  }
  const file = { format: data.corrections.format };
  for (const [kind, section] of Object.entries(sections)) file[kind] = Object.fromEntries(section);
  const href = URL.createObjectURL(new Blob([JSON.stringify(file)], { type: "application/json" }));
  html("a", { href, download: "corrections.json" }).click();
  showNotice("Downloaded. Bring the file into the run with: tt review RUN --corrections FILE", 10);
}

function isValidEntry([kind, , { digest, time, tags = [], checked = [], rejected = [] }]) {
  const isAnnotation = ({ label, box }) => typeof label === "string" && box.length === 4 && box.every(Number.isFinite);
  const hasValidFields =
    kind === VIDEO_KIND
      ? typeof rejected === "boolean"
      : Array.isArray(tags) && checked.every(isAnnotation) && rejected.every(isAnnotation);
  return typeof digest === "string" && Number.isInteger(time) && hasValidFields;
}

async function loadCorrections(file) {
  try {
    const content = JSON.parse(await file.text());
    const loaded = listFileEntries(content);
    const isSupported = content.format <= data.corrections.format && (IMAGE_KIND in content || VIDEO_KIND in content);
    if (!isSupported || !loaded.every(isValidEntry)) throw new TypeError();
    const merged = loaded.filter(mergeEntry);
    for (const entry of merged) backend.writeEntry(entry);
    showNotice(`Loaded ${formatCount(loaded.length, "decision")}, of which ${merged.length} were new.`);
  } catch {
    showNotice(`${file.name} is not a corrections file that this page can read. Nothing was changed.`);
  }
}
