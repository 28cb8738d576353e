/* Lists of shapes, as people type them. */
#include "harness.h"
#include "shapes/shapes.h"

TEST(every_spelling_gives_the_one_shape) {
    const char *const spellings[] = {
        "(77,640,768),",
        "77, 640, 768",
        "77x640x768",
        "77 X 640 X 768",
        "77\u00D7640\u00D7768",
        "77 640 768",
        "77\t640\t768",
        "77;640;768",
        "[77, 640, 768]",
        "\"77\",\"640\",\"768\"",
        "M=77 K=768 N=640",
        "77.0,640.0,768.0",
        "7.700000000000000000e+01 6.400000000000000000e+02 7.680000000000000000e+02",
        "7.7E+01,640,768",
        "k,m,n\n768,77,640",
        "KxMxN\n768x77x640",
        "# k m n\n768 77 640",
        "M,N,K\n(77, 640, 768),",
        "SD1.5 at batch 2\n\n,,\n77,640,768 # the text's keys\n# 1,2,3\n",
        "\xEF\xBB\xBF\"M\",\"N\",\"K\"\r\n77,640,768\r\n",
        "m,n,k\r77,640,768\r",
        "layer,M,bits,N,K,note\n\"to k, 2 #1\",77,,640,768,\n",
        "name k n m\nto_k 768 640 77",
        ";M;N;K\n0;77;640;768",
        "77x640x768\n(77, 640, 768)\n"};
    for (int i = 0; i < COUNT_OF(spellings); i++) {
        shape_list list = {0};
        assert_ok(parse_shapes("file", spellings[i], &list));
        assert_int_equal(list.count, 1);
        assert_memory_equal(list.items, (&(shape){77, 640, 768}), sizeof(shape));
    }
}

TEST(quoted_thousands_are_read) {
    shape_list list = {0};
    assert_ok(parse_shapes("file", "M,N,K\n1,\"28,672\",\"4,096\"", &list));
    assert_memory_equal(list.items, (&(shape){1, 28672, 4096}), sizeof(shape));
}

TEST(a_bad_row_is_refused_by_its_line) {
    const char *const bad[][2] = {{"1,2,3\r\n\r\n77,640", "has 2 values"},
                                  {"\n\n77", "has 1 value"},
                                  {"\n\n1,2,3,4", "has 4 values"},
                                  {"title\n1,2,3\n77,-640,768", "N is \"-640\""},
                                  {"\n\n77x-640x768", "N is \"-640\""},
                                  {"m,n,k\n\n77,640,76.8", "K is \"76.8\""},
                                  {"\n\n1 4.000 4096", "N is \"4.000\""},
                                  {"m;n;k\n\n7,5;640;768", "M is \"7,5\""},
                                  {"\n\n77,64O,768", "N is \"64O\""},
                                  {"m,n,k\n1,2,3\n#N/A,640,768", "M is \"#N/A\""},
                                  {"\n\n#REF!,640,768", "M is \"#REF!\""},
                                  {"m,n,k\n1,2,3\n#N/A,#N/A,#N/A", "M is \"#N/A\""},
                                  {"1,2,3\n\n16x4kx4k", "N is \"4k\""},
                                  {"\n\n1,1.10E+04,768", "N is \"1.10E+04\""},
                                  {"\n\n7.75e+01,640,768", "M is \"7.75e+01\""},
                                  {"\n\n0,640,768", "M is \"0\""},
                                  {"m,n,k\n\n77,,768", "N is \"\""},
                                  {"\n\n1,1,99999999999999999999999", "K is \"9999"},
                                  {"4096,640,768\n77,640,768\n4173,1280,1536\n", "totals"},
                                  {"m,n,k,us\n\n1,4,096,4,096,2", "6 columns"}};
    for (int i = 0; i < COUNT_OF(bad); i++) {
        shape_list list = {0};
        assert_refused(parse_shapes("file", bad[i][0], &list), "file, line 3", bad[i][1]);
        assert_int_equal(list.count, 0);
    }
    assert_refused(parse_shapes("file", "M,N,K\n", &(shape_list){0}), "file", "no shape");
}

TEST(a_row_of_totals_is_no_shape) {
    const char *const lists[] = {"layer,M,N,K\nq,4096,640,768\nk,77,640,768\nTotal,4173,1280,1536",
                                 "4096 640 768\n77 640 768\nGrand total: 4173 1280 1536\n",
                                 "x;M;N;K\ntotal_q;4096;640;768\nSum;4096;640;768\nk;77;640;768"};
    for (int i = 0; i < COUNT_OF(lists); i++) {
        shape_list list = {0};
        assert_ok(parse_shapes("file", lists[i], &list));
        assert_int_equal(list.count, 2);
        assert_int_equal(list.items[1].m, 77);
    }
    shape_list series = {0};
    assert_ok(parse_shapes("file", "16x1024x1024\n32x2048x2048\n48x3072x3072", &series));
    assert_int_equal(series.count, 3);
}

TEST(a_long_list_keeps_its_order_and_drops_repeats) {
    shape_list list = {0};
    for (int i = 0; i < 200000; i++) add_shape(&list, (shape){1 + i % 100000, 64, 64});
    assert_int_equal(list.count, 100000);
    for (int i = 0; i < list.count; i++) assert_int_equal(list.items[i].m, 1 + i);
}

TEST(the_built_in_lists_are_whole) {
    shape_list llm = {0}, diffusion = {0};
    assert_ok(load_shapes("llm", &llm));
    assert_ok(load_shapes("diffusion", &diffusion));
    assert_int_equal(llm.count, 36);
    assert_int_equal(diffusion.count, 56);
    assert_memory_equal(&llm.items[35], (&(shape){4096, 57344, 8192}), sizeof(shape));
    shape_list moe = {0};
    assert_ok(load_shapes("moe", &moe));
    assert_int_equal(moe.count, 32);
    assert_memory_equal(&moe.items[6], (&(shape){32768, 1536, 2048, 128}), sizeof(shape));
    shape_list listed = {0};
    assert_ok(parse_shapes("file", "M,N,K,Experts\n8,64,32,4\n8,64,32,\n", &listed));
    assert_memory_equal(listed.items, ((shape[]){{8, 64, 32, 4}, {8, 64, 32, 0}}),
                        2 * sizeof(shape));
    assert_fails(load_shapes("lm", &llm), NMM_IO_FAILED, "llm, diffusion, moe or a file");
}

int main(void) {
    const struct CMUnitTest tests[] = {RUN(every_spelling_gives_the_one_shape),
                                       RUN(quoted_thousands_are_read),
                                       RUN(a_bad_row_is_refused_by_its_line),
                                       RUN(a_row_of_totals_is_no_shape),
                                       RUN(a_long_list_keeps_its_order_and_drops_repeats),
                                       RUN(the_built_in_lists_are_whole)};
    return finish_tests(cmocka_run_group_tests(tests, NULL, NULL));
}
