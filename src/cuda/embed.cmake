# Writes FILES, which lie under ROOT, to OUTPUT as the C strings that cuda/embedded.h declares.
foreach(path IN LISTS FILES)
  file(RELATIVE_PATH name ${ROOT} ${path})
  file(READ ${path} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  string(APPEND names "\"${name}\",\n")
  string(APPEND texts "\"${escaped}\",\n")
endforeach()
list(LENGTH FILES count)
string(SHA256 digest "${names}${texts}")
file(WRITE ${OUTPUT} "#include \"cuda/embedded.h\"
const int embedded_count = ${count};
const char embedded_digest[] = \"${digest}\";
const char *const embedded_names[] = {${names}};
const char *const embedded_texts[] = {${texts}};
")
