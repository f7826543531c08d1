"""Operations on masks: components, skeletons, lesions and postprocessing."""
