# Gives the targets umpool::umpool, the shared library, and umpool::static.
if(NOT TARGET umpool::umpool)
  get_filename_component(_umpool_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(umpool::umpool SHARED IMPORTED)
  set_target_properties(umpool::umpool PROPERTIES
    IMPORTED_LOCATION "${_umpool_prefix}/lib/libumpool.so.1"
    IMPORTED_SONAME libumpool.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_umpool_prefix}/include")
  add_library(umpool::static STATIC IMPORTED)
  set_target_properties(umpool::static PROPERTIES
    IMPORTED_LOCATION "${_umpool_prefix}/lib/libumpool.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_umpool_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m")
  unset(_umpool_prefix)
endif()
