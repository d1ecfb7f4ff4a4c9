// The live page's backend. A decision stays in the outbox, and in the browser's storage, until the server has saved it.

const POLL_INTERVAL_MS = 250;
const HIDDEN_POLL_INTERVAL_MS = 2000;
const UPCOMING_IMAGE_COUNT = 6;
const OUTBOX_PREFIX = `outbox/${crypto.randomUUID()}/`;

async function postJson(endpoint, body) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${endpoint}`, request).catch(() => {
    throw new Error("The server is not running.");
  });
  const content = await response.json().catch(() => ({}));
  if (response.ok) return content;
  throw new Error(typeof content.detail === "string" ? content.detail : `The server returned ${response.status}.`);
}

const backend = {
  // Entry key -> { entry, base }, where `base` is the server's decision that `entry` was derived from.
  outbox: new Map(),
  sequence: 0,
  minTime: 0,
  error: null,
  wake: () => {},

  async start() {
    // The first update comes before any image is shown, so that the first image has the newest boxes.
    await this.fetchUpdates().catch(() => {});
    // Decisions that an earlier tab could not send, because its server had stopped.
    for (const [
      key,
      {
        entry: [kind, name, decision],
        base,
      },
    ] of readStorage("outbox/")) {
      writeStorage(key, undefined);
      replayChange(kind, { name, digest: decision.digest }, base, decision);
    }
    setTimeout(() => this.runSyncLoop());
  },

  writeEntry(entry, previous) {
    const key = getEntryKey(entry);
    this.setPending(key, { entry, base: this.outbox.get(key)?.base ?? previous });
    this.wake();
  },

  setPending(key, pending) {
    if (pending) this.outbox.set(key, pending);
    else this.outbox.delete(key);
    writeStorage(OUTBOX_PREFIX + key, pending);
  },

  countUnsaved() {
    return this.outbox.size;
  },

  save() {
    if (this.error) downloadCorrections();
    else showNotice("Every decision is saved to the run at once.", 3);
  },

  /** Requests never overlap, so their responses cannot arrive out of order. */
  async runSyncLoop() {
    for (;;) {
      const hadError = Boolean(this.error);
      try {
        if (this.outbox.size) await this.flushOutbox();
        const hasChanges = await this.fetchUpdates();
        this.error = null;
        if (hasChanges || hadError) render();
      } catch (error) {
        this.error = error.message;
        render();
      }
      if (this.outbox.size && !this.error) continue;
      await new Promise((resolve) => {
        this.wake = resolve;
        setTimeout(resolve, document.hidden || this.error ? HIDDEN_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
      });
    }
  },

  /** The server refuses a change whose base is outdated, and returns its own decision to merge the change into. */
  async flushOutbox() {
    const sent = [...this.outbox];
    const changes = sent.map(
      ([
        ,
        {
          entry: [kind, name, decision],
          base,
        },
      ]) => ({ kind, name, decision, base_time: base.time ?? null }),
    );
    const { conflicts } = await postJson("decisions", { changes });
    sent.forEach(([key, { entry }], index) => {
      const { entry: latest, base } = this.outbox.get(key);
      const [kind, name, decision] = latest;
      const conflict = conflicts[index];
      if (!conflict) return this.setPending(key, latest === entry ? undefined : { entry: latest, base: entry[2] });
      this.outbox.delete(key);
      setEntry([kind, name, conflict]);
      replayChange(kind, { name, digest: decision.digest }, base, decision);
    });
    render();
  },

  async fetchUpdates() {
    const upcoming = listUpcomingImages(UPCOMING_IMAGE_COUNT).map(({ name }) => name);
    const update = await postJson("updates", { since: this.sequence, upcoming });
    const hasChanges = update.sequence !== this.sequence;
    this.sequence = update.sequence;
    for (const entry of update.decisions) if (!this.outbox.has(getEntryKey(entry))) mergeEntry(entry);
    if (hasChanges) applyModelUpdate(update);
    return hasChanges;
  },
};
