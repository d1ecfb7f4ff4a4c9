// The offline page's backend: decisions stay in the browser's storage until the user downloads them.

const getLatestTime = (list) => list.reduce((latest, [, , { time }]) => Math.max(latest, time), 0);
const isEntryKey = (key) => [IMAGE_KIND, VIDEO_KIND].some((kind) => key.startsWith(`${kind}/`));

const backend = {
  savedTime: getLatestTime(listFileEntries(data.corrections)),
  error: null,

  get minTime() {
    return this.savedTime + 1;
  },

  start() {
    for (const [key, value] of readStorage("")) {
      // An entry that is not the later one has reached the run.
      if (!this.mergeStoredValue(key, value) && isEntryKey(key)) writeStorage(key, undefined);
    }
    addEventListener("storage", ({ key, newValue }) => {
      if (!key?.startsWith(STORAGE_PREFIX) || newValue === null) return;
      if (this.mergeStoredValue(key.slice(STORAGE_PREFIX.length), JSON.parse(newValue))) render();
    });
  },

  mergeStoredValue(key, value) {
    if (key === "saved") this.savedTime = Math.max(this.savedTime, value);
    return key === "saved" || (isEntryKey(key) && mergeEntry(value));
  },

  writeEntry(entry) {
    writeStorage(getEntryKey(entry), entry);
  },

  countUnsaved() {
    return entries.values().reduce((count, [, , { time }]) => count + (time > this.savedTime), 0);
  },

  save() {
    downloadCorrections();
    this.savedTime = Math.max(this.savedTime, getLatestTime([...entries.values()]));
    writeStorage("saved", this.savedTime);
  },
};
