/* The parts of UMF that umpool lacks. They link, and ignore their arguments. */

/* Gives UMF_RESULT_ERROR_NOT_SUPPORTED. */
#define REFUSE(name) int name(void) { return 5; }
/* Gives a null pointer, where the call has no result code. */
#define NOTHING(name) void *name(void) { return 0; }

NOTHING(umfDevDaxMemoryProviderOps)
NOTHING(umfLevelZeroMemoryProviderOps)
REFUSE(umfDevDaxMemoryProviderParamsCreate)
REFUSE(umfDevDaxMemoryProviderParamsDestroy)
REFUSE(umfDevDaxMemoryProviderParamsSetDeviceDax)
REFUSE(umfDevDaxMemoryProviderParamsSetName)
REFUSE(umfDevDaxMemoryProviderParamsSetProtection)
REFUSE(umfLevelZeroMemoryProviderParamsCreate)
REFUSE(umfLevelZeroMemoryProviderParamsDestroy)
REFUSE(umfLevelZeroMemoryProviderParamsSetContext)
REFUSE(umfLevelZeroMemoryProviderParamsSetDevice)
REFUSE(umfLevelZeroMemoryProviderParamsSetDeviceOrdinal)
REFUSE(umfLevelZeroMemoryProviderParamsSetFreePolicy)
REFUSE(umfLevelZeroMemoryProviderParamsSetMemoryType)
REFUSE(umfLevelZeroMemoryProviderParamsSetName)
REFUSE(umfLevelZeroMemoryProviderParamsSetResidentDevices)
REFUSE(umfLevelZeroMemoryProviderResidentDeviceChange)
