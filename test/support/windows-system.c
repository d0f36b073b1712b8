// A made-up PC behind the signatures of Windows' counters, DXCore and package functions, for Linux.
#include <stdint.h>
#include <string.h>
#include <uchar.h>

#define E_INVALIDARG ((int32_t)0x80070057)
#define ERROR_INSUFFICIENT_BUFFER 122
#define PDH_MORE_DATA 0x800007D2
#define PDH_CSTATUS_NO_COUNTER 0xC0000BB9
#define PDH_CSTATUS_INVALID_DATA 0xC0000BBA
#define PDH_INVALID_ARGUMENT 0xC0000BBD
#define PDH_FMT_LARGE 0x400
#define EQUALS(text, literal) equals(text, u"" literal)

static size_t length_of(const char16_t *text) { return *text ? 1 + length_of(text + 1) : 0; }

static int equals(const char16_t *a, const char16_t *b) {
  return length_of(a) == length_of(b) && !memcmp(a, b, 2 * length_of(a));
}

// Counters. Process 12 has memory on two adapters, which grows with each collection.

typedef struct {
  const char16_t *szName;
  struct {
    uint32_t CStatus;
    int64_t largeValue;
  } FmtValue;
} PDH_FMT_COUNTERVALUE_ITEM_W;

static int64_t collections, dedicated = 5000000000, shared = 300;

uint32_t PdhOpenQueryW(const char16_t *source, uintptr_t user, int64_t **query) {
  *query = &collections;
  return 0;
}

uint32_t PdhAddEnglishCounterW(void *query, const char16_t *path, uintptr_t user, int64_t **counter) {
  if (EQUALS(path, "\\GPU Process Memory(*)\\Dedicated Usage")) *counter = &dedicated;
  else if (EQUALS(path, "\\GPU Process Memory(*)\\Shared Usage")) *counter = &shared;
  else return PDH_CSTATUS_NO_COUNTER;
  return 0;
}

uint32_t PdhCollectQueryData(int64_t *query) {
  ++*query;
  return 0;
}

uint32_t PdhGetFormattedCounterArrayW(int64_t *counter, uint32_t format, uint32_t *size,
                                      uint32_t *count, PDH_FMT_COUNTERVALUE_ITEM_W *out) {
  const PDH_FMT_COUNTERVALUE_ITEM_W items[] = {
      {u"pid_123_luid_0x00000000_0x0000D3B5_phys_0", {0, 77}},
      {u"pid_12_luid_0x00000000_0x0000D3B5_phys_0", {0, *counter}},
      {u"pid_12_luid_0x00000000_0x0000E001_phys_0", {1, collections}},
      {u"pid_12_luid_0x00000000_0x0000F002_phys_0", {PDH_CSTATUS_INVALID_DATA, 999}},
  };
  if (format != PDH_FMT_LARGE) return PDH_INVALID_ARGUMENT;
  int fits = *size >= sizeof items;
  *size = sizeof items;
  *count = sizeof items / sizeof *items;
  if (!fits) return PDH_MORE_DATA;
  memcpy(out, items, sizeof items);
  return 0;
}

// DXCore. The one adapter has the LUID 2:5.

typedef struct {
  uint32_t a;
  uint16_t b, c;
  uint8_t d[8];
} GUID;
typedef struct {
  uint32_t LowPart;
  int32_t HighPart;
} LUID;

static const GUID FACTORY = {0x78ee5945, 0xc36e, 0x4b13, {0xa6, 0x69, 0, 0x5d, 0xd1, 0x1c, 0x0f, 6}};
static const GUID ADAPTER = {
    0xf0db4c7f, 0xfe5a, 0x42a2, {0xbd, 0x62, 0xf2, 0xa6, 0xcf, 0x6f, 0xc8, 0x3e}};
static int references;

int OpenReferences(void) { return references; }
static uint32_t release(void *self) { return --references; }

static int32_t get_property(void *self, uint32_t property, size_t size, uint64_t *out) {
  if (property != 1 || size != sizeof *out) return E_INVALIDARG;
  *out = 32ull << 48 | 101 << 16 | 6790;
  return 0;
}

static void *adapter_methods[] = {[2] = release, [6] = get_property};
static void **adapter = adapter_methods;

static int32_t get_adapter_by_luid(void *self, const LUID *luid, const GUID *id, void **out) {
  if (luid->HighPart != 2 || luid->LowPart != 5 || memcmp(id, &ADAPTER, 16)) return E_INVALIDARG;
  references++;
  *out = &adapter;
  return 0;
}

static void *factory_methods[] = {[2] = release, [4] = get_adapter_by_luid};
static void **factory = factory_methods;

int32_t DXCoreCreateAdapterFactory(const GUID *id, void **out) {
  if (memcmp(id, &FACTORY, 16)) return E_INVALIDARG;
  references++;
  *out = &factory;
  return 0;
}

// Packages. One family has two versions for x64 and Arm each.

int32_t GetPackagesByPackageFamily(const char16_t *family, uint32_t *count, char16_t **names,
                                   uint32_t *length, char16_t *buffer) {
  static const char16_t all[] =
      u"Runtime_2.9.0.0_x64__8wekyb3d8bbwe\0Runtime_2.10.0.0_x64__8wekyb3d8bbwe\0"
      u"Runtime_2.9.0.0_arm64__8wekyb3d8bbwe\0Runtime_2.10.0.0_arm64__8wekyb3d8bbwe";
  if (!EQUALS(family, "Runtime_8wekyb3d8bbwe")) return *count = *length = 0;
  int fits = *count >= 4 && *length >= sizeof all / 2;
  *count = 4;
  *length = sizeof all / 2;
  if (!fits) return ERROR_INSUFFICIENT_BUFFER;
  memcpy(buffer, all, sizeof all);
  for (int index = 0; index < 4; index++, buffer += length_of(buffer) + 1) names[index] = buffer;
  return 0;
}

int32_t GetPackagePathByFullName(const char16_t *name, uint32_t *length, char16_t *path) {
  if (*length < length_of(name) + 4) return ERROR_INSUFFICIENT_BUFFER;
  memcpy(path, u"C:\\", 6);
  memcpy(path + 3, name, 2 * length_of(name) + 2);
  return 0;
}

static int dependencies;

int AddedDependencies(void) { return dependencies; }

int32_t TryCreatePackageDependency(void *user, const char16_t *family, uint64_t version,
                                   int architectures, int lifetime, const char16_t *artifact,
                                   int options, const char16_t **id) {
  if (!EQUALS(family, "Runtime_8wekyb3d8bbwe")) return E_INVALIDARG;
  *id = u"dependency";
  return 0;
}

int32_t AddPackageDependency(const char16_t *id, int32_t rank, int options, void **context,
                             char16_t **full_name) {
  *context = &dependencies;
  dependencies += EQUALS(id, "dependency");
  return 0;
}
