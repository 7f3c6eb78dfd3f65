/** The arrays that the kernel sends. */

/** A buffer need not be aligned, so it is copied. */
export function bufferOf(view: DataView): ArrayBuffer {
  return new Uint8Array(view.buffer, view.byteOffset, view.byteLength).slice().buffer;
}
