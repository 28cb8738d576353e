# Writes the trees in FILES to OUTPUT, as the C strings that tune/forest.h declares.
foreach(path IN LISTS FILES)
  file(READ ${path} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  string(APPEND texts "\"${escaped}\",\n")
endforeach()
file(WRITE ${OUTPUT} "const char *const shipped_trees[] = {${texts}0};\n")
