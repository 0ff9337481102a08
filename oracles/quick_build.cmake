# Most of llama.cpp's build goes to its options, templates, images and HTTP. What a benchmark times
# keeps -O3: ggml, libllama, sampling and the tools' own code.
function(optimize_plumbing_less)
    foreach(target llama-common mtmd server-context llama-server-impl cpp-httplib)
        target_compile_options(${target} PRIVATE -Og)
    endforeach()
    set_source_files_properties(common/sampling.cpp DIRECTORY common PROPERTIES COMPILE_OPTIONS -O3)
endfunction()
cmake_language(DEFER CALL optimize_plumbing_less)
