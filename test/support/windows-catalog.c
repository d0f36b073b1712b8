// The Windows ML catalog's C API, for Linux. Its providers are the lines of a file beside it, and
// an installed one has a marker file there, so that all processes agree. See windows-libraries.ts.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef int32_t HRESULT;
typedef int BOOL;
#define S_OK 0
#define E_PENDING ((HRESULT)0x8000000A)
#define E_ABORT ((HRESULT)0x80004004)
#define E_INVALIDARG ((HRESULT)0x80070057)
#define MAX_PROVIDERS 8
#define STEPS 4

typedef enum { READY, NOT_READY, NOT_PRESENT } WinMLEpReadyState;

typedef struct {
  const char *name, *version, *packageFamilyName, *libraryPath, *packageRootPath;
  WinMLEpReadyState readyState;
  int certification;
} WinMLEpInfo;

typedef struct WinMLAsyncBlock {
  void *context;
  void (*callback)(struct WinMLAsyncBlock *);
  void (*progress)(struct WinMLAsyncBlock *, double);
} WinMLAsyncBlock;

typedef struct {
  char name[64], version[32], library[1024];
  unsigned failure, step_ms;
  atomic_bool is_ready, is_cancelled;
  /** The operation under way. */
  WinMLAsyncBlock *block;
  pthread_t thread;
  _Atomic HRESULT status;
} Provider;

static Provider providers[MAX_PROVIDERS];
static int provider_count;

static FILE *open_beside_library(const char *suffix, const char *mode) {
  Dl_info library;
  char file[4096];
  dladdr(providers, &library);
  snprintf(file, sizeof file, "%s.%s", library.dli_fname, suffix);
  return fopen(file, mode);
}

static void log_event(const char *event, const Provider *provider) {
  FILE *file = open_beside_library("log", "a");
  if (!file) return;
  fprintf(file, "%s %s\n", event, provider->name);
  fclose(file);
}

static WinMLEpReadyState state_of(const Provider *provider) {
  if (provider->is_ready) return READY;
  FILE *marker = open_beside_library(provider->name, "r");
  if (marker) fclose(marker);
  return marker ? NOT_READY : NOT_PRESENT;
}

HRESULT WinMLEpCatalogCreate(void **catalog) {
  FILE *file = open_beside_library("providers", "r");
  if (!file) return (HRESULT)0x80040154;
  for (provider_count = 0; provider_count < MAX_PROVIDERS; provider_count++) {
    Provider *next = &providers[provider_count];
    if (fscanf(file, "%63s %31s %u %u %1023[^\n]", next->name, next->version, &next->failure,
               &next->step_ms, next->library) != 5) {
      break;
    }
  }
  fclose(file);
  *catalog = providers;
  return S_OK;
}

HRESULT WinMLEpCatalogEnumProviders(void *catalog,
                                    BOOL (*callback)(Provider *, const WinMLEpInfo *, void *),
                                    void *context) {
  if (catalog != providers) return E_INVALIDARG;
  for (Provider *provider = providers; provider < providers + provider_count; provider++) {
    WinMLEpInfo info = {.name = provider->name, .readyState = state_of(provider)};
    if (info.readyState != NOT_PRESENT) info.version = provider->version;
    if (!callback(provider, &info, context)) break;
  }
  return S_OK;
}

HRESULT WinMLEpGetReadyState(Provider *provider, WinMLEpReadyState *state) {
  *state = state_of(provider);
  return S_OK;
}

static const char *library_of(const Provider *provider) {
  return provider->is_ready ? provider->library : "";
}

HRESULT WinMLEpGetLibraryPathSize(Provider *provider, size_t *size) {
  *size = strlen(library_of(provider)) + 1;
  return S_OK;
}

HRESULT WinMLEpGetLibraryPath(Provider *provider, size_t size, char *buffer, size_t *used) {
  if (size <= strlen(library_of(provider))) return E_INVALIDARG;
  strcpy(buffer, library_of(provider));
  if (used) *used = strlen(buffer) + 1;
  return S_OK;
}

static HRESULT download(Provider *provider) {
  log_event("download", provider);
  for (int step = 1; step <= STEPS; step++) {
    if (provider->block->progress) provider->block->progress(provider->block, 100.0 * step / STEPS);
    for (unsigned ms = 0; ms < provider->step_ms && !provider->is_cancelled; ms++) usleep(1000);
    if (provider->is_cancelled) return E_ABORT;
    if (provider->failure && step == STEPS / 2) return provider->failure;
  }
  fclose(open_beside_library(provider->name, "w"));
  return S_OK;
}

static void *make_ready(void *argument) {
  Provider *provider = argument;
  HRESULT status = state_of(provider) == NOT_PRESENT ? download(provider) : provider->failure;
  provider->is_ready = status == S_OK;
  provider->status = status;
  if (provider->block->callback) provider->block->callback(provider->block);
  return NULL;
}

HRESULT WinMLEpEnsureReadyAsync(Provider *provider, WinMLAsyncBlock *block) {
  if (provider->block) return E_INVALIDARG;
  provider->block = block;
  provider->status = E_PENDING;
  provider->is_cancelled = 0;
  pthread_create(&provider->thread, NULL, make_ready, provider);
  return S_OK;
}

static Provider *owner_of(const WinMLAsyncBlock *block) {
  for (int index = 0; index < provider_count; index++) {
    if (providers[index].block == block) return &providers[index];
  }
  return NULL;
}

HRESULT WinMLAsyncGetStatus(WinMLAsyncBlock *block, BOOL wait) {
  Provider *provider = owner_of(block);
  if (!provider) return E_INVALIDARG;
  while (wait && provider->status == E_PENDING) usleep(1000);
  return provider->status;
}

HRESULT WinMLAsyncCancel(WinMLAsyncBlock *block) {
  Provider *provider = owner_of(block);
  if (!provider) return E_INVALIDARG;
  log_event("cancel", provider);
  provider->is_cancelled = 1;
  return S_OK;
}

void WinMLAsyncClose(WinMLAsyncBlock *block) {
  Provider *provider = owner_of(block);
  if (!provider) return;
  pthread_join(provider->thread, NULL);
  provider->block = NULL;
  log_event("close", provider);
}
