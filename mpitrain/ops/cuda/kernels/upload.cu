// Reads pinned host memory from the device, PACK bytes a thread.
// Example: PACK=16
// Example: PACK=1

KERNEL(256) upload(const void* host, void* out, i64 size) {
  i64 at = thread_in_grid() * PACK;
  if (at < size) store((char*)out + at, load<PACK>((const char*)host + at));
}
