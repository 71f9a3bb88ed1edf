// Preloaded into User-Mode Linux, which has too little room for the registers of a CPU with AMX.
// The host takes them only whole, so the part that the guest does not know of is filled in here.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <string.h>
#include <sys/uio.h>

enum { GETREGSET = 0x4204, SETREGSET = 0x4205 };
static long (*real)(int, int, void *, void *);

__attribute__((constructor)) static void find_real(void) { real = dlsym(RTLD_NEXT, "ptrace"); }

long ptrace(int request, int pid, void *address, void *data) {
  static char registers[1 << 15];  // the guest's stacks are too small, and it has one CPU
  static struct iovec whole = {registers, sizeof registers};
  static int is_known;
  if (request != SETREGSET || address != (void *)NT_X86_XSTATE) return real(request, pid, address, data);
  if (!is_known && real(GETREGSET, pid, address, &whole)) return -1;
  is_known = 1;
  struct iovec *part = data;
  memcpy(registers, part->iov_base, part->iov_len < whole.iov_len ? part->iov_len : whole.iov_len);
  return real(SETREGSET, pid, address, &whole);
}
