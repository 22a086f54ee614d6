// Runs on the audio thread, and hands the page a tenth of a second of samples at a time.

registerProcessor(
  "tap",
  class extends AudioWorkletProcessor {
    samples = [];

    process([channels]) {
      this.samples.push(...(channels[0] ?? []));
      if (this.samples.length >= sampleRate / 10) this.port.postMessage(Float32Array.from(this.samples.splice(0)));
      return true;
    }
  },
);
