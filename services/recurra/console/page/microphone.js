// Recording from the microphone.

/**
 * Starts recording, and returns `{rate, stop}`. `onSamples` gets a Float32Array ten times a second.
 */
export async function record(onSamples) {
  if (!navigator.mediaDevices) throw new Error("Browsers allow the microphone only on localhost or over HTTPS.");
  const audio = { channelCount: 1, noiseSuppression: false, echoCancellation: false, autoGainControl: false };
  const microphone = await navigator.mediaDevices.getUserMedia({ audio });
  const context = new AudioContext();
  await context.audioWorklet.addModule(new URL("microphone-worklet.js", import.meta.url));
  const tap = new AudioWorkletNode(context, "tap", { numberOfOutputs: 0 });
  tap.port.onmessage = ({ data }) => onSamples(data);
  context.createMediaStreamSource(microphone).connect(tap);
  function stop() {
    tap.port.onmessage = null;
    microphone.getTracks().forEach((track) => track.stop());
    context.close();
  }
  return { rate: context.sampleRate, stop };
}
