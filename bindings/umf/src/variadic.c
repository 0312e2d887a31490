/* The calls with variable arguments, which stable Rust cannot define. ctl.rs does the work. */
#include <stdarg.h>
#include <stddef.h>

int umpool_ctl(int query, const char *path, void *value, size_t size, va_list *arguments);

size_t umpool_ctl_next(va_list *arguments) { return va_arg(*arguments, size_t); }

typedef int control(void *state, int source, const char *path, void *value, size_t size, int query, va_list arguments);

/* Sends a table a query that has no arguments. */
int umpool_ctl_send(control *entry, void *state, int source, const char *path, void *value, size_t size, int query, ...) {
  va_list arguments;
  va_start(arguments, query);
  int result = entry(state, source, path, value, size, query, arguments);
  va_end(arguments);
  return result;
}

#define QUERY(name, query)                                         \
  int name(const char *path, void *value, size_t size, ...) {      \
    va_list arguments;                                             \
    va_start(arguments, size);                                     \
    int result = umpool_ctl(query, path, value, size, &arguments); \
    va_end(arguments);                                             \
    return result;                                                 \
  }

QUERY(umfCtlGet, 0)
QUERY(umfCtlSet, 1)
QUERY(umfCtlExec, 2)
