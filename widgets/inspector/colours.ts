/** Values as colours. A level is 1 to 255 along the scale, and 0 where there is no value. */

// Evenly spaced samples of viridis (van der Walt and Smith, CC0), as in notebook/widgets/inspector/scales.py.
const STOPS = [0x440154, 0x472d7b, 0x3b528b, 0x2c728e, 0x21918c, 0x28ae80, 0x5ec962, 0xaddc30, 0xfde725];

export const GRADIENT = `linear-gradient(to right, ${STOPS.map((stop) => `#${stop.toString(16)}`).join()})`;

const channels = Uint8Array.from({ length: 4 * 256 }, (_, index) => {
  const [level, channel] = [index >> 2, index & 3];
  if (!level) return 0;
  if (channel === 3) return 255;
  const place = ((level - 1) / 254) * (STOPS.length - 1);
  const of = (stop: number) => (STOPS[stop]! >> (16 - 8 * channel)) & 255;
  return Math.round(of(Math.floor(place)) * (1 - (place % 1)) + of(Math.ceil(place)) * (place % 1));
});

/** By level, as the pixels of an ImageData. */
export const PIXELS = new Uint32Array(channels.buffer);

export type Limits = [number, number];
export type Curve = (value: number) => number;

export const linear: Curve = (value) => value;

/** Equal limits put everything in the middle. */
export function leveller([low, high]: Limits, curve: Curve): (value: number) => number {
  const [start, range] = [curve(low), curve(high) - curve(low)];
  return (value) => {
    if (Number.isNaN(value)) return 0;
    return 1 + Math.round(254 * (range ? Math.min(1, Math.max(0, (curve(value) - start) / range)) : 0.5));
  };
}

export function inkOn(level: number): string {
  return level > 140 ? "#000" : "#fff";
}
