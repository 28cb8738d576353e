# Writes the digest of FILES to OUTPUT, as a C string.
foreach(path IN LISTS FILES)
  file(SHA256 ${path} one)
  string(APPEND all ${one})
endforeach()
string(SHA256 digest "${all}")
file(WRITE ${OUTPUT} "const char cpu_digest[] = \"${digest}\";\n")
