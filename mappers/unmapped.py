"""Paddle operators that have no mapper, by reason. The error message quotes the reason."""

_REASONS = {
    "ONNX has no matrix factorization, and one found by iteration would not be Paddle's": """
        eig eigh eigvals eigvalsh lstsq lu lu_solve lu_unpack matrix_rank matrix_rank_atol_rtol matrix_rank_tol qr svd
        svdvals
    """,
    "ONNX cannot sample from this distribution": """
        binomial dirichlet poisson standard_gamma truncated_gaussian_random graph_khop_sampler graph_sample_neighbors
        weighted_sample_neighbors tdm_sampler random_routing
    """,
    "ONNX's operators give no exact formula for it": "gammaincc hash nextafter pyramid_hash",
    "it reads files, text or Python, which ONNX cannot; do that step before the model": """
        decode_jpeg faster_tokenizer load load_combine py_func read read_file run_program save save_combine
    """,
    "no mapper converts this operator on LoD tensors; rebuild that layer on padded tensors with lengths": """
        attention_lstm cvm deformable_psroi_pooling linear_chain_crf locality_aware_nms match_matrix_tensor
        merge_lod_tensor merge_lod_tensor_infer retinanet_detection_output split_lod_tensor var_conv_2d
    """,
    "it belongs to training or evaluation; save the model for inference, after eval()": """
        adadelta adagrad adam adamax adamw asgd auc bipartite_match chunk_eval class_center_sample decayed_adagrad
        detection_map ftrl fused_batch_norm_act fused_bn_add_activation fused_dconv_drelu_dbn
        fused_scale_bias_relu_conv_bn generate_mask_labels generate_proposal_labels hsigmoid_loss lamb
        mine_hard_examples momentum nadam nce precision_recall radam resnet_basic_block resnet_unit
        retinanet_target_assign rmsprop rpn_target_assign rprop sgd shuffle_batch teacher_student_sigmoid_loss warpctc
        warprnnt yolo_loss
    """,
    "it spans several devices; save the model from one": """
        all_gather all_reduce all_to_all alltoall barrier broadcast global_gather global_scatter mp_allreduce_sum
        recv_v2 reduce reduce_scatter send_v2
    """,
    "Paddle's inference optimizer wrote it; export the model as it was saved before that": """
        add_group_norm_silu dequantize fused_conv2d_add_act fused_elemwise_activation fused_elemwise_add_activation
        fused_embedding_eltwise_layernorm fused_embedding_fc_lstm fused_fc_elementwise_layernorm
        fused_scale_bias_add_relu fused_token_prune fusion_group fusion_seqexpand_concat_fc fusion_seqpool_cvm_concat
        fusion_transpose_flatten_concat max_pool2d_v2 multi_gru multihead_matmul openvino_engine quant_linear quantize
        requantize skip_layernorm squeeze_excitation_block tensorrt_engine yolo_box_head yolo_box_post
    """,
    "it is a GPU serving kernel that keeps a cache, routes experts or computes in 8 bits; save the plain layers": """
        block_multihead_attention flash_attn_v3 flash_attn_v3_varlen flashmask_attention flashmask_attention_v2
        fp8_fp8_half_gemm_fused fp8_gemm_blockwise fp8_quant_blockwise fused_multi_transformer
        fused_multi_transformer_int8 llm_int8_linear masked_multihead_attention moe moe_combine moe_gate_dispatch
        moe_permute moe_unpermute assign_pos blha_get_max_len build_src_rank_and_local_expert_id
        calc_reduced_attn_scores expand_modality_expert_id fused_act_dequant fused_gate_attention fused_stack_quant
        fused_stack_transpose_quant fused_transpose_split_quant fused_transpose_wlch_split_quant
        fused_weighted_swiglu_act_quant limit_by_capacity moe_combine_auto moe_combine_no_weight
        moe_gate_dispatch_and_quant moe_gate_dispatch_auto moe_gate_dispatch_partial_nosoftmaxtopk
        moe_gate_dispatch_permute number_count prune_gate_by_capacity qkv_unpack_mha flashmask_get_unique_id
    """,
    "it samples tokens with Paddle's GPU generator; return the probabilities, and sample after the model": """
        top_p_sampling
    """,
    "it packs a weight for GPU kernels; pack it before saving, and keep the result as a parameter": "weight_quantize",
    "it checks values for debugging; leave its results out of the model's outputs": """
        accuracy_check assert check_numerics disable_check_model_nan_inf enable_check_model_nan_inf
    """,
    "it belongs to parameter servers and their recommendation models; save the dense layers alone": """
        fake_init fetch_barrier fused_embedding_seq_pool fused_seqpool_cvm heter_listen_and_serv listen_and_serv
        lookup_table_dequant rank_attention send send_and_recv send_barrier tdm_child unzip
    """,
    "Paddle 3 dropped it, and no mapper is written; rebuild the layer from plain operators": "similarity_focus spp",
    "it is internal to Paddle's executor, compiler or gradients; save the model with paddle.jit.save": """
        abs_p add_n_array add_p alloc_float_status ap_facade ap_trivial_fusion_begin ap_trivial_fusion_end ap_variadic
        average_accumulates bernoulli_p broadcast_p cal_aux_loss cast_p check_finite_and_unscale check_memory_continue
        clear_float_status coalesce_tensor comm_init_all concat_p copy_cross_scope cos_p create_array_like
        create_double_buffer_reader create_py_reader cross_entropy_with_softmax_bwd_w_downcast delete_var dequeue dgc
        dgc_clip_by_norm dgc_momentum dist_concat div_p div_scale dpsgd enqueue eq_p erf_p exp_p fill_constant_p
        fused_adam fused_swiglu_weighted_bwd gather_p ge_p get_float_status get_places get_tensor_from_selected_rows
        gt_p lars_momentum lod_array_length log_p lookup_table matmul_p max_p memcpy_d2h_multi_io merge_selected_rows
        merged_adam merged_momentum mul_p ne_p nop onednn_to_paddle_layout p_recv p_recv_array p_send p_send_array
        positive_negative_pair pow2_decay_with_linear_warmup pow_p proximal_gd queue_generator reduce_sum_p reshape_p
        rsqrt_p scatter_add_p seed select_output select_p set shadow_feed_tensors shadow_output share_buffer sin_p
        slice_assign_p slice_select_p split_p sqrt_p sub_p sync_calc_stream sync_comm_stream tanh_p tensor_to_array
        transfer_dtype transfer_layout transpose_p uniform_random_p update_loss_scaling write_to_array
    """,
}

UNMAPPED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
